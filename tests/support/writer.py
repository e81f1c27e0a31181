"""A backend that writes one answer, in vLLM's four APIs and with its habits.

Like vLLM it splits emoji over tokens, keeps text back for stop strings, searches only its own
output for them, and starts with the whole prompt if that ends inside a character. Events are the
captured ones, with other values. From a prompt that is no start of its answer, it writes `WRONG`.
"""

import asyncio
import codecs
import functools
import itertools
import json
import re
from typing import NamedTuple

from tests.support.backend import DONE, recorded

TEXT = "Facts:\n\n1. The sky 🙂🚀 is {blue}, as a process called scattering makes it.\n\n2. 天空."
THOUGHT = "Hm, the sky."
ARGUMENTS = '{"path": "a}\\"", "mode": {"x": 1}}'
WRONG = "WRONG"
SHELLS = {"Bash": "command", "bash": "command", "exec_command": "cmd"}  # Agents' tools.
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
_VOCABULARY = {}
_NUMBERS = itertools.count()
_TURN, _END = "<assistant>", "<end>"
_MARKS = {"<think>": "reasoning", "</think>": "content", "<call>": "arguments"}


def encode(text):
    pieces = re.findall(rb"</?[a-z]+>| ?[a-zA-Z]+|\n+|[\x80-\xff]{1,2}|.", text.encode(), re.S)
    return [_VOCABULARY.setdefault(piece, len(_VOCABULARY)) for piece in pieces]


def decode(ids):
    return b"".join(map(list(_VOCABULARY).__getitem__, ids))


def tool_name(body):
    """The agent's shell, if it offers one."""
    offered = (tool.get("function", tool).get("name") for tool in body.get("tools") or ())
    return next((name for name in offered if name in SHELLS), "open")


def events_of(body):
    return [json.loads(data) for data in re.findall(rb"(?m)^data: (\{.*)", body)]


class Step(NamedTuple):
    """One token, and what the output parser makes of it."""

    token: int
    kind: str
    text: str
    finish: str | None = None
    stop: str | None = None


class Writer:
    """A `behave` for backends.

    Each of `cuts` ends one stream after so many events. Each of `aborts` stops one after so many
    tokens, until a control call aborts it. `parser` is vLLM's output parser:

    - "qwen" thinks aloud, and tells from the prompt whether the thought has ended.
    - "harmony" thinks aloud, and drops all that comes before a mark that it has seen itself.
    - "json" takes an output that starts with a brace for a tool call, and drops it.
    """

    def __init__(
        self,
        *cuts,
        cut=lambda request: request.drop(),
        takes_ids=True,
        continues=True,
        parser=None,
        calls_tool=False,
        stores=False,
        one_by_one=False,
    ):
        self.cuts, self.cut, self.aborts, self.stopped = list(cuts), cut, [], []
        self.takes_ids, self.continues, self.parser = takes_ids, continues, parser
        self.calls_tool, self.stores, self.one_by_one = calls_tool, stores, one_by_one
        self.generations, self.unsent, self.text, self.arguments = [], [], TEXT, ARGUMENTS
        self.events = 0  # In its first stream.
        self._senders = set()

    @property
    def script(self):
        thought = f"<think>{THOUGHT}</think>" if self.parser in ("qwen", "harmony") else ""
        return thought + self.text + (f"<call>{self.arguments}" if self.calls_tool else "")

    def __call__(self, request):
        body, path = request.json, request.target.partition("?")[0]
        if path == "/tokenize":
            return request.reply(body={"tokens": encode(body["prompt"])})
        if path == "/detokenize":
            return request.reply(body={"prompt": decode(body["tokens"]).decode(errors="replace")})
        if path in ("/abort_requests", "/pause", "/sleep", "/resume", "/wake_up"):
            self.abort(body.get("request_ids"))
            return request.reply(body={})
        if request.method == "GET":
            return request.reply(200 if self.stores else 404, {})
        limits = ("max_output_tokens", "max_completion_tokens", "max_tokens")
        default = 16 if path == COMPLETIONS else 9999
        limit = next((body[name] for name in limits if body.get(name) is not None), default)
        if not body.get("min_tokens", 0) <= limit > 0:
            return request.reply(400, {"error": {"message": "bad limit", "code": 400}})
        prompt = self._prompt(path, body)
        steps = list(self._generate(prompt, limit, body, path == COMPLETIONS))
        if not body.get("stream"):
            return request.reply(body=_whole(path, body, prompt, steps))
        self.generations.append(request)
        return self._stream(request, prompt, steps)

    def abort(self, answer_ids=None):
        for entry in list(self.stopped):
            request, answer_id, ending = entry
            if not answer_ids or any(name.startswith(answer_id) for name in answer_ids):
                self.stopped.remove(entry)
                request.end(*ending)

    def _stream(self, request, prompt, steps):
        body, number = request.json, next(_NUMBERS)
        dialect = {MESSAGES: _message, RESPONSES: _response}.get(request.target, _chunks)
        if self.aborts:
            steps = steps[: self.aborts.pop(0)]
            answer_id, sent, ending = dialect(body, prompt, steps, number, is_aborted=True)
            request.open_stream(*map(_framed, sent))
            return self.stopped.append((request, answer_id, [*map(_framed, ending)]))
        _, output, ending = dialect(body, prompt, steps, number)
        stream = [*map(_framed, output + ending)]
        count = self.cuts.pop(0) if self.cuts else None
        if not self.events:
            self.events = len(stream)
        self.unsent = stream[count:] if count else []
        finish = request.end if count is None else lambda: self.cut(request)
        if not self.one_by_one:
            request.open_stream(*stream[:count])
            return finish()
        self._senders.add(task := asyncio.create_task(_send_each(request, stream[:count], finish)))
        return task.add_done_callback(self._senders.discard)

    def _prompt(self, path, body):
        if self.takes_ids and path == CHAT and "kv_transfer_params" in body:
            return body["kv_transfer_params"]["prompt_token_ids"]
        if path == COMPLETIONS:
            return encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        messages = body.get("messages") or body["input"]
        messages = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        )
        system = [{"role": "system", "content": body["system"]}] if "system" in body else []
        turns = [f"<{turn.get('role', 'tool')}>{_text(turn)}" for turn in system + messages]
        turns = "".join(map(str.strip, turns) if body.get("chat_template") == "trim" else turns)
        goes_on = body.get("continue_final_message") and self.continues
        return encode(turns if goes_on else turns + _TURN)

    def _generate(self, prompt, limit, body, is_raw):
        done, script = decode(prompt).rpartition(_TURN.encode())[2], self.script
        ids, skip = encode(script), len(done)
        if not script.encode().startswith(done):
            ids, skip = encode(WRONG), 0
        while ids and skip >= len(decode(ids[:1])):
            skip -= len(decode([ids.pop(0)]))
        if skip:
            ids[:1] = encode(decode(ids[:1])[skip:].decode())
        kind = "content"
        if self.parser == "qwen" and b"</think>" not in done:
            kind = "reasoning"
        elif self.parser == "harmony" or (self.parser == "json" and decode(ids[:1]) == b"{"):
            kind = "dropped"
        utf8 = codecs.getincrementaldecoder("utf-8")()
        start = utf8.decode(decode(prompt))
        text, sent = start if utf8.getstate()[0] or start.endswith("\ufffd") else "", 0
        stops = body.get("stop") or body.get("stop_sequences") or []
        shows_stop = body.get("include_stop_str_in_output")
        kept_back = 0 if shows_stop else max(map(len, stops), default=1) - 1
        for count, token in enumerate([*ids, *encode(_END)], 1):
            piece = utf8.decode(decode([token]))
            if piece in _MARKS and not is_raw:
                kind, piece = _MARKS[piece], ""
            text += "" if piece == _END else piece
            finish = "stop" if count > len(ids) else "length" if count == limit else None
            stop = next(filter(text.__contains__, stops), None)
            if stop:
                text, finish = text.partition(stop)[0] + (stop if shows_stop else ""), "stop"
            end = len(text) if finish else max(sent, len(text) - kept_back)
            end = sent if utf8.getstate()[0] and not finish else end
            yield Step(token, "content" if is_raw else kind, text[sent:end], finish, stop)
            sent = end
            if finish:
                return


async def _send_each(request, events, finish):
    """A proxy on this loop reads each event before the next is written."""
    request.open_stream()
    for event in events:
        for _ in range(4):
            await asyncio.sleep(0)
        request.chunks(event)
    finish()


def _text(turn):
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


@functools.cache
def _captured_text(name):
    return json.dumps(events_of(recorded(name)))


def _captured(name):
    return json.loads(_captured_text(name))


def _framed(event):
    if event is None:
        return DONE
    name = f"event: {event['type']}\n" if "type" in event else ""
    data = json.dumps(event, separators=(",", ":"), ensure_ascii=False)
    return f"{name}data: {data}\n\n".encode()


def _usage(prompt, steps):
    usage = {"prompt_tokens": len(prompt), "total_tokens": len(prompt) + len(steps)}
    usage["completion_tokens"] = len(steps)
    if any(step.kind == "reasoning" for step in steps):
        count = sum(step.kind == "reasoning" for step in steps)
        usage["completion_tokens_details"] = {"reasoning_tokens": count}
    return usage


def _whole(path, body, prompt, steps):
    text = "".join(step.text for step in steps if step.kind == "content")
    if path == RESPONSES:
        usage = {"input_tokens": len(prompt), "output_tokens": len(steps)}
        output = [{"type": "message"}] if text else []
        answer = {"id": body.get("request_id"), "status": "incomplete", "output": output}
        return answer | {"usage": usage, "input_messages": [{"tokens": prompt}]}
    ids = {"prompt_token_ids": prompt if body.get("return_token_ids") else None}
    if path == MESSAGES:  # Claude Code asks for one after a stream has failed.
        start, *events = _message(body, prompt, steps, 0)[1]
        content = [event["content_block"] for event in events if "content_block" in event]
        for block, (kind, pieces) in zip(content, _blocks(steps), strict=True):
            text = "".join(pieces)
            block |= {"input": json.loads(text)} if kind == "arguments" else {"text": text}
        stop_reason = "tool_use" if steps[-1].kind == "arguments" else "end_turn"
        usage = {"input_tokens": len(prompt), "output_tokens": len(steps)}
        return start["message"] | {"content": content, "stop_reason": stop_reason, "usage": usage}
    choice = {"text": text, **ids} if path == COMPLETIONS else {"message": {"content": text}}
    answer = {"choices": [choice | {"finish_reason": steps[-1].finish}]}
    return answer | {"usage": _usage(prompt, steps)} | ({} if path == COMPLETIONS else ids)


def _chunks(body, prompt, steps, number, is_aborted=False):
    role, chunk, *_, usage_chunk = _captured("chat_stream_usage.http")
    own, has_ids = {"id": f"cmpl-{number}", "created": number}, body.get("return_token_ids")
    options, is_chat = body.get("stream_options") or {}, "messages" in body
    events, offset, has_call = [], 0, False
    if is_chat:
        events.append(role | own | {"prompt_token_ids": prompt if has_ids else None})
    if is_aborted and steps:
        steps = [*steps, Step(None, "content", "", "abort")]
    for index, step in enumerate(steps):
        is_hidden = step.kind == "reasoning" and body.get("include_reasoning") is False
        delta = {} if step.kind == "dropped" or is_hidden else {step.kind: step.text}
        if step.kind == "arguments":
            call = {"index": 0, "function": {"arguments": step.text}}
            if not has_call:
                call |= {"id": "call-1", "type": "function", "function": {"name": tool_name(body)}}
            delta, has_call = {"content": None, "tool_calls": [call]}, True
        if not (delta or has_ids or step.finish):
            continue
        choice = {"index": 0, **({"delta": delta} if is_chat else {"text": step.text})}
        choice["logprobs"], token = None, str(step.token)
        if body.get("logprobs") and is_chat:
            choice["logprobs"] = {"content": [{"token": token, "logprob": -1, "top_logprobs": []}]}
        elif body.get("logprobs"):
            choice["logprobs"], offset = (
                {"tokens": [token], "text_offset": [offset]},
                offset + len(token),
            )
        choice["finish_reason"] = (
            "tool_calls" if has_call and step.finish == "stop" else step.finish
        )
        if step.finish or not is_chat:
            choice["stop_reason"] = step.stop
        if not is_chat:
            choice["prompt_token_ids"] = prompt if has_ids and not index else None
        choice["token_ids"] = [step.token] if has_ids and step.token is not None else None
        events.append(chunk | own | {"choices": [choice]})
        if options.get("continuous_usage_stats"):
            events[-1]["usage"] = _usage(prompt, steps[: index + 1])
    ending = [events.pop()] if is_aborted and steps else []
    if is_aborted and not steps:  # The role comes only with the abort.
        events, ending = [], events
    if options.get("include_usage"):
        generated = [step for step in steps if step.token is not None]
        ending.append(usage_chunk | own | {"usage": _usage(prompt, generated)})
    return own["id"], events, [*ending, None]


def _blocks(steps):
    """Each run of one kind of output, with its pieces."""
    shown = (step for step in steps if step.kind != "dropped" and step.text)
    runs = itertools.groupby(shown, lambda step: step.kind)
    return [(kind, [step.text for step in run]) for kind, run in runs]


def _message(body, prompt, steps, number, is_aborted=False):
    start, opening, delta, *_, closing, end, stop = _captured("messages_stream.http")
    start["message"] |= {"id": f"msg-{number}"}
    start["message"]["usage"]["input_tokens"] = len(prompt)
    events = [start]
    for index, (kind, pieces) in enumerate(blocks := _blocks(steps)):
        block, delta_type, field = {
            "content": ({"type": "text", "text": ""}, "text_delta", "text"),
            "reasoning": ({"type": "thinking", "thinking": ""}, "thinking_delta", "thinking"),
            "arguments": (
                {"type": "tool_use", "id": "call-1", "name": tool_name(body), "input": {}},
                *("input_json_delta", "partial_json"),
            ),
        }[kind]
        at = {"index": index}
        events.append(opening | at | {"content_block": block})
        events += [delta | at | {"delta": {"type": delta_type, field: each}} for each in pieces]
        events.append(closing | at)
    reason = "end_turn"
    if steps and is_aborted:
        reason = None
    elif steps and steps[-1].finish == "length":
        reason = "max_tokens"
    elif steps and steps[-1].stop:
        reason = "stop_sequence"
    elif steps and steps[-1].kind == "arguments":
        reason = "tool_use"
    end["delta"] = {"stop_reason": reason, "stop_sequence": steps[-1].stop if steps else None}
    end["usage"] = {"input_tokens": len(prompt), "output_tokens": len(steps)}
    last = -1 if blocks else len(events) if steps else 0
    return f"msg-{number}", events[:last], [*events[last:], end, stop]


def _response(body, prompt, steps, number, is_aborted=False):
    created, in_progress, *_, end = _captured("responses_stream.http")
    own = {"id": body.get("request_id", f"resp_{number}")}
    own["max_output_tokens"] = body.get("max_output_tokens", 9999)
    for event in (created, in_progress, end):
        event["response"] |= own
    events, closing, output = [created, in_progress], [], []
    for index, (kind, pieces) in enumerate(_blocks(steps)):
        events += closing
        text, at = "".join(pieces), {"output_index": index, "item_id": f"item_{number}_{index}"}
        item = {"id": at["item_id"], "status": "in_progress"}
        if kind == "arguments":
            item |= {
                "type": "function_call",
                "call_id": "call-1",
                "name": tool_name(body),
                "arguments": "",
            }
            name, parts, done = "function_call_arguments", [], {"arguments": text}
            closing = [{"type": f"response.{name}.done", **at, **done, "name": tool_name(body)}]
        else:
            name = "output_text" if kind == "content" else "reasoning_text"
            item |= {"type": "message", "role": "assistant", "content": []}
            item |= {} if kind == "content" else {"type": "reasoning", "summary": []}
            part = {"type": name, "text": text, "annotations": [], "logprobs": None}
            at["content_index"], done = 0, {"content": [part]}
            parts = [{"type": "response.content_part.added", **at, "part": part | {"text": ""}}]
            closing = [
                {"type": f"response.{name}.done", **at, "text": text, "logprobs": []},
                {"type": "response.content_part.done", **at, "part": part},
            ]
        output.append(item | done | {"status": "completed"})
        added = {"type": "response.output_item.added", "output_index": index, "item": item}
        deltas = [{"type": f"response.{name}.delta", **at, "delta": each} for each in pieces]
        events += [added, *parts, *(each | {"logprobs": []} for each in deltas)]
        closing.append(added | {"type": "response.output_item.done", "item": output[-1]})
    usage = {"input_tokens": len(prompt), "output_tokens": len(steps)}
    end["response"] |= {"output": output, "usage": usage | {"total_tokens": sum(usage.values())}}
    if is_aborted or steps[-1].finish != "length":
        end["response"] |= {"status": "completed", "incomplete_details": None}
    numbered = [e | {"sequence_number": n} for n, e in enumerate([*events, *closing, end])]
    return own["id"], numbered[: len(events)], numbered[len(events) :]
