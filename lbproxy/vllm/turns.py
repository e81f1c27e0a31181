"""Tells whether a request ends in a user's text or in a tool's result, on all three APIs.

    API               A tool's result is
    chat completions  a message with the role `tool`, or `function`
    messages          a `tool_result` block in a message with the role `user`
    responses         an item whose type ends in `_output`

Agents add notes of their own after a result, and those are passed over: system and developer
messages, and Claude Code's `<system-reminder>` texts, which have the role `user`.
"""

from typing import Any

from lbproxy.scheduler.prompt import TurnKind

_MAX_ITEMS = 64  # Messages looked at, and blocks of each; bounds the cost of an odd body.
_REMINDER = "<system-reminder>"


def kind_of_turn(fields: dict[str, Any]) -> TurnKind:
    """Classify a decoded body. A field of the wrong type is the backend's to refuse."""
    items = fields.get("messages") or fields.get("input")
    if type(items) is not list:
        return _first_in_body(fields) if type(items) is str else TurnKind.OTHER
    has_text = False
    for item in items[: -_MAX_ITEMS - 1 : -1]:
        if type(item) is not dict:
            return TurnKind.OTHER
        role, content = item.get("role"), item.get("content")
        if role == "system" or role == "developer":
            continue
        if role == "user" and type(content) is str:
            has_text = has_text or not _is_reminder(content)
        elif _is_result(item):
            return TurnKind.TYPED if has_text else TurnKind.TOOL
        elif role == "user":
            has_text = has_text or not all(_is_reminder(b.get("text")) for b in _blocks(item))
        elif not has_text:
            return TurnKind.OTHER
        else:  # The model's own message, call or reasoning.
            return TurnKind.TYPED if fields.get("tools") else TurnKind.REPLY
    return _first_in_body(fields) if has_text else TurnKind.OTHER


def _first_in_body(fields: dict[str, Any]) -> TurnKind:
    """A user's text with no answer before it in the body, though a stored one may precede it."""
    if fields.get("tools"):
        return TurnKind.TYPED
    return TurnKind.REPLY if fields.get("previous_response_id") else TurnKind.OPENING


def _is_result(item: dict[str, Any]) -> bool:
    role, kind = item.get("role"), item.get("type")
    if role == "user":
        return any(block.get("type") == "tool_result" for block in _blocks(item))
    return role in ("tool", "function") or (type(kind) is str and kind.endswith("_output"))


def _blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return [b for b in content[-_MAX_ITEMS:] if type(b) is dict] if type(content) is list else []


def _is_reminder(text: object) -> bool:
    """Whether the text is one reminder and nothing else."""
    if type(text) is not str or not text.startswith(_REMINDER):
        return False
    return text[-32:].rstrip().endswith("</system-reminder>")
