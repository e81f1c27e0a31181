"""`/v1/messages`, where vLLM continues no message but does take a prompt's token ids.

So we put the request in chat form and have `/tokenize` render that. Its length must be the one that
the stream reported, or our form is not vLLM's, and the answer is not continued.
"""

import json
from collections.abc import Iterator
from typing import Any

from lbproxy.resume.tokenizer import Tokenizer
from lbproxy.resume.transcript import Json, Transcript, Unsafe

_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_BILLING_LINE = "x-anthropic-billing-header"  # vLLM leaves it out of the prompt.


class Messages(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self._prompt_tokens = self._blocks = self._offset = 0
        self._thinking: list[str] = []
        self._open: str | None = None  # The type of the last block, until it stops.
        self._joins = False  # Whether the continuation's first block is the rest of the text.

    def take(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self._prompt_tokens = _input(event)
            case "content_block_start":
                self._open, self._blocks = event["content_block"]["type"], event["index"] + 1
                self.has_tool_call |= self._open not in ("text", "thinking")
                self.has_reasoning |= self._open == "thinking"
            case "content_block_delta":
                self.add_text(event["delta"].get("text", ""))
                self._thinking += filter(None, [event["delta"].get("thinking")])
            case "content_block_stop":
                self._open = None
            case "message_delta":
                self.finished = self.can_end = True
            case "message_stop":
                self.ended = True

    async def continuation(self, request: Json, tokenizer: Tokenizer) -> Json:
        text = self.text_to_carry(request)
        if self._open == "thinking" or (not text and (self.has_reasoning or self.has_tool_call)):
            raise Unsafe
        self._joins = bool(text or self._open)
        self._offset = self._blocks - bool(self._open)
        if not text:
            return request
        self.require_free_text(request, (request.get("output_config") or {}).get("format"))
        chat, partial = _as_chat(request), {"role": "assistant", "content": text}
        if self._thinking:
            partial["reasoning"] = "".join(self._thinking)
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        prompt = await tokenizer.render(chat)
        ids = await tokenizer.render(chat | flags | {"messages": [*chat["messages"], partial]})
        if not (prompt and ids and len(ids) > len(prompt) == self._prompt_tokens):
            raise Unsafe
        self.count(len(ids) - len(prompt))
        changes = self.lower_limit(request, "max_tokens")
        return request | changes | {"kv_transfer_params": {"prompt_token_ids": ids}}

    def accepts(self, opening: Json) -> bool:
        if _input(opening) != self._prompt_tokens + self.in_prompt:
            raise Unsafe
        return True

    def rewrite(self, event: Json) -> list[Json]:
        kind = event["type"]
        if kind == "message_start":
            return []
        if kind == "message_delta":
            self._move_back(event["usage"])
            return [*self._close_block(), event]
        if "index" not in event:
            return [event]
        closing: list[Json] = []
        if kind == "content_block_start" and self._joins and not event["index"]:
            if event["content_block"]["type"] not in ("text", "thinking"):
                closing, self._joins, self._offset = self._close_block(), False, self._blocks
            elif self._open:
                return []
            else:
                event["content_block"] = {"type": "text", "text": ""}
        elif kind == "content_block_delta" and self._joins and not event["index"]:
            # A parser that has not seen the thinking end takes the text for it.
            delta = event["delta"]
            if not (text := self.seam.join(delta.get("text") or delta.get("thinking") or "")):
                return []
            event["delta"] = {"type": "text_delta", "text": text}
        return [*closing, event | {"index": event["index"] + self._offset}]

    def ending(self) -> bytes:
        events: list[Json] = []
        if not self.finished:
            usage = {"input_tokens": self._prompt_tokens, "output_tokens": self.carried}
            delta = {"stop_reason": "max_tokens", "stop_sequence": None}
            events = [
                *self._close_block(),
                {"type": "message_delta", "delta": delta, "usage": usage},
            ]
        return b"".join(map(self.encode, [*events, {"type": "message_stop"}]))

    def _close_block(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": self._blocks - 1}] if self._open else []

    def _move_back(self, usage: Json) -> None:
        usage["output_tokens"] += self.carried
        left = self._prompt_tokens
        for name in reversed(_INPUT_COUNTS):
            if usage.get(name):
                usage[name] = min(usage[name], left)
                left -= usage[name]


def _input(start: Json) -> int:
    return sum(start["message"]["usage"].get(name) or 0 for name in _INPUT_COUNTS)


def _as_chat(request: Json) -> Json:
    turns = [{"role": "system", "content": request.get("system") or ""}, *request["messages"]]
    chat: Json = {"messages": [message for turn in turns for message in _chat_messages(turn)]}
    chat["chat_template_kwargs"] = request.get("chat_template_kwargs")
    if tools := request.get("tools"):
        chat["tools"] = [_chat_tool(tool) for tool in tools]
    return chat


def _chat_tool(tool: Json) -> Json:
    function = {"name": tool["name"], "description": tool.get("description")}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _chat_messages(turn: Json) -> Iterator[Json]:
    message: Json = {"role": turn["role"]}
    texts: list[str] = []
    for block in _blocks(turn["content"]):
        if block["type"] == "text":
            texts += filter(None, [block["text"]])
        elif block["type"] == "thinking":
            message["reasoning"] = message.get("reasoning", "") + block["thinking"]
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            call = {"id": block["id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif block["type"] == "tool_result":
            result = "\n".join(part["text"] for part in _blocks(block.get("content") or ""))
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}
        elif block["type"] != "redacted_thinking":  # With media, vLLM ignores the ids.
            raise Unsafe
    if turn["role"] == "system":
        texts = ["".join(text for text in texts if not text.startswith(_BILLING_LINE))]
    if any(texts):
        parts = [{"type": "text", "text": text} for text in texts]
        message["content"] = texts[0] if len(texts) == 1 else parts
    if len(message) > 1:
        yield message


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
