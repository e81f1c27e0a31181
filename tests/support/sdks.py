"""Streams through the real `openai` and `anthropic` SDKs, and reports all that a caller sees."""

from typing import NamedTuple

import anthropic
import openai

ERRORS = (openai.APIError, anthropic.APIError)


class Seen(NamedTuple):
    text: str
    reasoning: str
    arguments: str
    finish: str | None
    prompt_tokens: int
    output_tokens: int
    details: object = None


class Sdks:
    """`progress` has the text, reasoning and arguments of the latest stream, even if it raised."""

    def __init__(self, url, model="m"):
        self.model, self.progress = model, {}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="x", max_retries=0)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.openai.close()
        await self.anthropic.close()

    def _begin(self):
        self.progress = dict.fromkeys(("text", "reasoning", "arguments"), "")
        return self.progress

    async def chat(self, question="Hi", limit=99, usage=True, **extra):
        got, messages = self._begin(), [{"role": "user", "content": question}]
        options = {"model": self.model, "messages": messages, "max_tokens": limit, "stream": True}
        options["stream_options"] = {"include_usage": usage}
        chunks = []
        async for chunk in await self.openai.chat.completions.create(**options, extra_body=extra):
            chunks.append(chunk)
            for delta in (choice.delta for choice in chunk.choices):
                got["text"] += delta.content or ""
                got["reasoning"] += getattr(delta, "reasoning", None) or ""
                got["arguments"] += "".join(
                    c.function.arguments or "" for c in delta.tool_calls or ()
                )
        choices = [choice for chunk in chunks for choice in chunk.choices]
        assert sum(bool(choice.delta.role) for choice in choices) == 1
        logprobs = [each.token for c in choices if c.logprobs for each in c.logprobs.content]
        return _seen_in_chunks(got, chunks, usage, logprobs)

    async def completion(self, question="Hi<assistant>", limit=99, usage=True, **extra):
        got = self._begin()
        options = {"model": self.model, "prompt": question, "max_tokens": limit, "stream": True}
        options["stream_options"] = {"include_usage": usage}
        chunks = []
        async for chunk in await self.openai.completions.create(**options, extra_body=extra):
            chunks.append(chunk)
            got["text"] += "".join(choice.text for choice in chunk.choices)
        logprobs = [c.logprobs for chunk in chunks for c in chunk.choices if c.logprobs]
        return _seen_in_chunks(got, chunks, usage, [(e.tokens, e.text_offset) for e in logprobs])

    async def message(self, question="Hi", limit=99, **extra):
        got, messages = self._begin(), [{"role": "user", "content": question}]
        options = {"model": self.model, "messages": messages, "max_tokens": limit}
        fields = {"text": "text", "thinking": "reasoning", "partial_json": "arguments"}
        async with self.anthropic.messages.stream(**options, extra_body=extra) as stream:
            async for event in stream:
                for name, kind in fields.items() if event.type == "content_block_delta" else ():
                    got[kind] += getattr(event.delta, name, "")
            final = await stream.get_final_message()
        assert got["text"] == "".join(block.text for block in final.content if block.type == "text")
        prompt = sum(count or 0 for name, count in final.usage if name.endswith("input_tokens"))
        kinds = [block.type for block in final.content]
        return Seen(*got.values(), final.stop_reason, prompt, final.usage.output_tokens, kinds)

    async def response(self, question="Hi", limit=99, **extra):
        got, events = self._begin(), []
        options = {"model": self.model, "input": question, "max_output_tokens": limit}
        fields = {"output_text": "text", "reasoning_text": "reasoning"}
        async with self.openai.responses.stream(**options, extra_body=extra) as stream:
            async for event in stream:
                events += [event] if event.type != "keepalive" else []
                if event.type.endswith(".delta"):
                    got[fields.get(event.type.split(".")[1], "arguments")] += event.delta
            final = await stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (final.id, final.output_text) == (events[0].response.id, got["text"])
        assert {e.item_id for e in events if hasattr(e, "item_id")} == {i.id for i in final.output}
        frame = [event.type for event in events if not event.type.endswith(".delta")]
        usage = final.usage
        return Seen(*got.values(), final.status, usage.input_tokens, usage.output_tokens, frame)


def _seen_in_chunks(got, chunks, has_usage, logprobs):
    assert len({chunk.id for chunk in chunks}) == 1
    assert not any(getattr(c, "token_ids", None) for chunk in chunks for c in chunk.choices)
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [has_usage]
    (finish,) = [c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason]
    if not has_usage:
        return Seen(*got.values(), finish, 0, 0, logprobs)
    usage = chunks[-1].usage
    details = (usage.completion_tokens_details, logprobs)
    return Seen(*got.values(), finish, usage.prompt_tokens, usage.completion_tokens, details)
