import pytest
from multidict import CIMultiDict

from lbproxy.tenants.sessions import session_of

CLAUDE = {"X-Claude-Code-Session-Id": "s"}


@pytest.mark.parametrize(
    ("headers", "session"),
    [
        ({}, None),
        ({"x-session-id": "", "x-claude-code-agent-id": "a"}, None),
        (CLAUDE, "s"),
        ({"session-id": "s"}, "s"),
        ({"session-id": "parent", "thread-id": "s"}, "s"),
        ({"x-session-id": "s", "thread-id": "other"}, "s"),
    ],
)
def test_each_agents_header_names_its_session(headers, session):
    assert session_of(CIMultiDict(headers)) == session


def test_a_subagent_is_a_conversation_of_its_own():
    agents = ({}, {"x-claude-code-agent-id": "a"}, {"x-claude-code-agent-id": "b"})
    assert len({session_of(CIMultiDict(CLAUDE | agent)) for agent in agents}) == 3
