"""Telling a user's text from a tool's result, in bodies shaped like those of real agents."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbproxy.scheduler.prompt import TurnKind
from lbproxy.vllm.prompt_hash import describe
from lbproxy.vllm.turns import kind_of_turn

TOOLS = [{"name": "bash"}]
REMINDER = "<system-reminder>\nThe to-do list is empty.\n</system-reminder>\n"


def says(role, *content):
    return {"role": role, "content": content[0] if type(content[0]) is str else [*content]}


def text(words, kind="text"):
    return {"type": kind, "text": words}


ASK, ANSWER = says("user", "Fix the test."), says("assistant", "Done.")
CHAT_CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
CHAT_RESULT = {"role": "tool", "tool_call_id": "1", "content": "3 passed"}
USE = says("assistant", {"type": "tool_use", "id": "1", "name": "bash", "input": {}})
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "3 passed"}
ITEM = {"type": "message"} | says("user", text("Fix the test.", "input_text"))
CALL = {"type": "function_call", "call_id": "1", "name": "bash", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "1", "output": "3 passed"}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [ASK, CHAT_CALL, CHAT_RESULT]},
        {"messages": [ASK, CHAT_CALL, CHAT_RESULT, says("user", REMINDER)]},
        {"messages": [ASK, USE, says("user", RESULT)]},
        {"messages": [ASK, USE, says("user", RESULT, text(REMINDER))]},
        {"messages": [ASK, USE, says("user", RESULT, text("A skill's instructions"))]},
        {"messages": [ASK, USE, says("user", RESULT), says("system", "A note")]},
        {"messages": [ASK, USE, says("user", RESULT), says("user", text(REMINDER))]},
        {"input": [ITEM, {"type": "reasoning"}, CALL, OUTPUT]},
        {"input": [ITEM, CALL, OUTPUT | {"type": "custom_tool_call_output"}]},
        {"input": [ITEM, CALL, OUTPUT, says("developer", "The sandbox has changed.")]},
        {"input": [OUTPUT], "previous_response_id": "resp_1"},
    ],
)
def test_a_tools_result(body):
    prompt = describe(body | {"tools": TOOLS}, 256)
    assert (prompt.turn, prompt.ends_in_user_text) == (TurnKind.TOOL, False)


@pytest.mark.parametrize(
    ("body", "without_tools"),
    [
        ({"messages": [says("system", "Be brief."), ASK]}, TurnKind.OPENING),
        ({"messages": [says("user", text(REMINDER), text("Fix it."))]}, TurnKind.OPENING),
        ({"messages": [ASK, CHAT_CALL, CHAT_RESULT, ANSWER, ASK]}, TurnKind.REPLY),
        ({"messages": [ASK, ANSWER, ASK, says("system", "A note")]}, TurnKind.REPLY),
        ({"messages": [ASK, ANSWER, says("user", REMINDER + "Go on.")]}, TurnKind.REPLY),
        ({"messages": [ASK, CHAT_CALL, CHAT_RESULT, ASK]}, TurnKind.TYPED),
        ({"input": [says("developer", "Rules"), ITEM, ITEM]}, TurnKind.OPENING),
        ({"input": [ITEM, CALL, OUTPUT, {"type": "message"} | ANSWER, ITEM]}, TurnKind.REPLY),
        ({"input": "Fix the test."}, TurnKind.OPENING),
        ({"input": "Go on.", "previous_response_id": "resp_1"}, TurnKind.REPLY),
    ],
)
def test_a_users_text(body, without_tools):
    assert (kind_of_turn(body), describe(body, 256).ends_in_user_text) == (without_tools, True)
    assert kind_of_turn(body | {"tools": TOOLS}) is TurnKind.TYPED


@pytest.mark.parametrize(
    "body", [{"prompt": "Once"}, {"input": ["a", "b"]}, {"messages": [ASK, ANSWER]}, {}]
)
def test_neither(body):
    assert kind_of_turn(body) is TurnKind.OTHER


@pytest.mark.parametrize(
    ("body", "sequences"),
    [
        ({"messages": [ASK], "n": 4}, 4),
        ({"prompt": ["a", "b", "c"], "n": 2}, 6),
        ({"prompt": [1, 2, 3]}, 1),
        ({"input": [[1, 2], [3]]}, 2),
        ({"input": [ITEM, ITEM], "n": "many"}, 1),
    ],
)
def test_the_sequences_that_vllm_makes_of_a_request(body, sequences):
    assert describe(body, 256).sequences == sequences


WORDS = st.sampled_from(["user", "tool", "tool_result", REMINDER, None, 1])
KEYS = st.sampled_from(["role", "type", "content", "text"])
VALUES = st.recursive(WORDS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=8)


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.dictionaries(KEYS, VALUES) | VALUES, max_size=3))
def test_a_result_at_the_end_decides_and_nothing_else_raises(messages):
    assert kind_of_turn({"messages": messages}) in TurnKind
    assert kind_of_turn({"messages": [*messages, CHAT_RESULT]}) is TurnKind.TOOL
