"""Finds a request's session in the headers that clients and coding agents send."""

from lbproxy.proxy.headers import RequestHeaders


def session_of(headers: RequestHeaders) -> str | None:
    """A name for the request's conversation. A subagent has its own, as it has its own prompt."""
    session = (
        headers.get("x-session-id")  # Ours, and opencode's.
        or headers.get("x-claude-code-session-id")
        or headers.get("thread-id")  # Codex, whose subagents are threads of one session.
        or headers.get("session-id")
    )
    if session and (subagent := headers.get("x-claude-code-agent-id")):
        return f"{session}\n{subagent}"
    return session or None
