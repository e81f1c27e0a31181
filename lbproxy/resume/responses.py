"""`/v1/responses`, where vLLM continues a last message that is marked as incomplete."""

from lbproxy.resume.tokenizer import Tokenizer
from lbproxy.resume.transcript import Complete, Json, Transcript, Unsafe, showing_reasoning

_PREAMBLE = ("response.created", "response.in_progress")
_OPENING = ("response.output_item.added", "response.content_part.added")
_FINAL = ("response.completed", "response.incomplete", "response.failed")


class Responses(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._sequence = -1
        self._done: list[Json] = []
        self._item: Json = {}  # The one under way, with the types of its events so far.
        self._shown: set[str] = set()
        self._message: Json = {}  # The one that was cut, and those before it.
        self._earlier: list[Json] = []
        self._thoughts = 0
        self._is_full = False  # The limit is reached, so the continuation's token is dropped.

    def take(self, event: Json) -> None:
        kind, self._sequence = event["type"], event["sequence_number"]
        self._response = self._response or event["response"]
        self.ended = self.finished = kind in _FINAL
        if kind == "response.output_item.added":
            self._item, self._shown = event["item"], set()
            self.has_tool_call |= self._item["type"] not in ("message", "reasoning")
        elif kind == "response.output_item.done":
            self._item = {}
            self._done.append(event["item"])
        elif kind == "response.output_text.delta":
            self.add_text(event["delta"])
        self._thoughts += kind == "response.reasoning_text.delta"
        self._shown.add(kind)

    async def continuation(self, request: Json, tokenizer: Tokenizer) -> Json:
        text = self.text_to_carry(request)
        self._message, self._earlier = self._item, list(self._done)
        if (
            self._item.get("type") != "message"
            or "response.output_text.done" in self._shown
            or any(item["type"] != "reasoning" for item in self._done)
            or (self._done and not text)
        ):
            raise Unsafe
        self.require_free_text(request, (request.get("text") or {}).get("format"))
        thoughts = [part["text"] for item in self._done for part in item["content"]]
        ids = await tokenizer.encode("".join([*thoughts, text])) if text else []
        self.count(None if ids is None else len(ids))
        self.carried = max(self.carried, self._thoughts + bool(text))
        try:
            changes = self.lower_limit(request, "max_output_tokens")
        except Complete:  # The last event needs counts that only a backend has.
            changes, self._is_full = {"max_output_tokens": 1}, True
        if text:
            given = request["input"]
            given = [{"role": "user", "content": given}] if isinstance(given, str) else given
            partial = self._item | {"status": "incomplete", "content": [_part(text)]}
            changes["input"] = [*given, *self._done, partial]
            changes |= showing_reasoning(request)
        # Stored, it would have another id and only the rest of the text.
        return request | changes | {"store": False}

    def rewrite(self, event: Json) -> list[Json]:
        kind, events = event["type"], [event]
        if kind in _PREAMBLE:
            return []
        if "response" in event:
            events[:0] = self._close_message()
            self._mend_response(event["response"])
        elif event["output_index"] == 0:
            if event.get("item", self._message)["type"] != "message":
                raise Unsafe
            if kind in _OPENING and kind in self._shown:
                return []
            self._mend_message(event)
        if "output_index" in event:
            event["output_index"] += len(self._earlier)
        if event.get("delta") == "":
            return []
        return [e | {"sequence_number": n} for n, e in enumerate(events, self._sequence + 1)]

    def _mend_message(self, event: Json) -> None:
        if "item_id" in event:
            event["item_id"] = self._message["id"]
        if event["type"] == "response.output_text.delta":
            event["delta"] = "" if self._is_full else self.seam.join(event["delta"])
        elif event["type"] == "response.output_text.done":
            event["text"] = self.text.getvalue()
        elif event["type"] == "response.content_part.done":
            event["part"]["text"] = self.text.getvalue()
        elif event["type"] == "response.output_item.done":
            event["item"] = self._whole_message()

    def _close_message(self) -> list[Json]:
        """A continuation whose first token ends the answer has no message of its own."""
        if self._item is not self._message:
            return []
        text, index = self.text.getvalue(), {"output_index": len(self._earlier)}
        place = index | {"item_id": self._message["id"], "content_index": 0}
        return [
            {"type": "response.output_text.done", **place, "text": text, "logprobs": []},
            {"type": "response.content_part.done", **place, "part": _part(text)},
            {"type": "response.output_item.done", **index, "item": self._whole_message()},
        ]

    def _whole_message(self) -> Json:
        return self._message | {"status": "completed", "content": [_part(self.text.getvalue())]}

    def _mend_response(self, response: Json) -> None:
        for name in self._response.keys() & {"id", "created_at", "max_output_tokens"}:
            response[name] = self._response[name]
        later = [
            item for item in response["output"] if item["type"] not in ("message", "reasoning")
        ]
        response["output"] = [*self._earlier, self._whole_message(), *later]
        if usage := response.get("usage"):
            usage["input_tokens"] = left = max(0, usage["input_tokens"] - self.in_prompt)
            usage["output_tokens"] += self.carried - self._is_full
            usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
            details = usage.get("input_tokens_details") or {}
            for name in ("cached_tokens", "cache_write_tokens"):
                if details.get(name):
                    details[name] = min(details[name], left)
                    left -= details[name]


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
