"""A backend that writes one text, in vLLM's four dialects and with its habits.

Like vLLM it splits emoji over tokens, withholds text for stop strings, searches only its own output
for them, and starts with the whole prompt if that ends inside a character. Events are the captured
ones, with other values.
"""

import codecs
import itertools
import json
import re

from tests.support.backend import DONE, recorded

TEXT = (
    "Facts:\n\n1. The sky 🙂🚀 is blue, as a process called scattering makes it.\n\n2. It is 天空."
)
_VOCABULARY = {}
_NUMBERS = itertools.count()
_TURN = "<assistant>"


def encode(text):
    pieces = re.findall(rb" ?[a-zA-Z]+|\n+|[\x80-\xff]{1,2}|.", text.encode(), re.S)
    return [_VOCABULARY.setdefault(piece, len(_VOCABULARY)) for piece in pieces]


def decode(ids):
    return b"".join(map(list(_VOCABULARY).__getitem__, ids))


def render(body):
    if "messages" not in body:
        prompt = body["prompt"]
        return encode(prompt) if isinstance(prompt, str) else prompt
    turns = [f"<{turn['role']}>{_text(turn)}" for turn in body["messages"]]
    turns = "".join(map(str.strip, turns) if body.get("chat_template") == "trim" else turns)
    return encode(turns if body.get("continue_final_message") else turns + _TURN)


def _text(turn):
    content = turn["content"]
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _captured(name):
    return [json.loads(data) for data in re.findall(rb"data: (\{.*)", recorded(name))]


def events_of(body):
    return [json.loads(data) for data in re.findall(rb"(?m)^data: (\{.*)", body)]


class Writer:
    """A `behave` for backends. Each of `cuts` ends one stream, after so many events."""

    def __init__(self, *cuts, cut=lambda request: request.drop(), takes_ids=True):
        self.cuts, self._cut, self._takes_ids = list(cuts), cut, takes_ids
        self.generations, self.unsent, self.text = [], [], TEXT

    def __call__(self, request):
        body = request.json
        if request.target == "/tokenize":
            return request.reply(body={"count": len(render(body)), "tokens": render(body)})
        if request.target == "/detokenize":
            return request.reply(body={"prompt": decode(body["tokens"]).decode(errors="replace")})
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        limit = (16 if "prompt" in body else 99) if limit is None else limit
        limit = body.get("max_output_tokens", limit)
        if not body.get("min_tokens", 0) <= limit > 0:
            return request.reply(400, {"error": {"message": "bad limit", "code": 400}})
        self.generations.append(request)
        dialect = {"messages": _message, "responses": _response}.get(request.target[4:], _chunks)
        prompt = self._prompt(request.target, body)
        steps = list(self._generate(prompt, limit, body.get("stop", [])))
        stream = [_framed(event) for event in dialect(body, prompt, steps, next(_NUMBERS))]
        count = self.cuts.pop(0) if self.cuts else None
        self.unsent = stream[count:] if count else []
        request.open_stream(*stream[:count])
        return request.end() if count is None else self._cut(request)

    def _prompt(self, path, body):
        if self._takes_ids and "kv_transfer_params" in body:
            return body["kv_transfer_params"]["prompt_token_ids"]
        if path == "/v1/responses":
            given = body["input"]
            given = [{"role": "user", "content": given}] if isinstance(given, str) else given
            goes_on = given[-1].get("status") == "incomplete"
            return render({"messages": given, "continue_final_message": goes_on})
        if "system" in body:
            return render(
                {"messages": [{"role": "system", "content": body["system"]}, *body["messages"]]}
            )
        return render(body)

    def _generate(self, prompt, limit, stops):
        """Yield each token's id, text and finish reason."""
        done = decode(prompt).rpartition(_TURN.encode())[2]
        assert self.text.encode().startswith(done), done
        ids, skip = encode(self.text), len(done)
        while ids and skip >= len(decode(ids[:1])):
            skip -= len(decode([ids.pop(0)]))
        if skip:
            ids[:1] = encode(decode(ids[:1])[skip:].decode())
        utf8 = codecs.getincrementaldecoder("utf-8")()
        start = utf8.decode(decode(prompt))
        text, sent = start if utf8.getstate()[0] or start.endswith("\ufffd") else "", 0
        held = max(map(len, stops), default=1) - 1
        for count, token in enumerate([*ids, *encode("\0")], 1):
            text += utf8.decode(decode([token])).strip("\0")
            reason = "stop" if count > len(ids) else "length" if count == limit else None
            for stop in filter(text.__contains__, stops):
                text, reason = text.partition(stop)[0], "stop"
            end = len(text) if reason else max(sent, len(text) - held)
            end = sent if utf8.getstate()[0] and not reason else end
            yield token, text[sent:end], reason
            sent = end
            if reason:
                return


def _framed(event):
    if event is None:
        return DONE
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def _chunks(body, prompt, steps, number):
    role, chunk, *_, last = _captured("chat_stream_usage.http")
    own, has_ids = {"id": f"cmpl-{number}", "created": number}, body.get("return_token_ids")
    if "messages" in body:
        yield role | own | {"prompt_token_ids": prompt if has_ids else None}
    for index, (token, text, reason) in enumerate(steps):
        choice = chunk["choices"][0] | {"finish_reason": reason, "delta": {"content": text}}
        choice["token_ids"] = [token] if has_ids else None
        if "prompt" in body:
            choice["text"] = choice.pop("delta")["content"]
            choice["prompt_token_ids"] = prompt if has_ids and not index else None
        yield chunk | own | {"choices": [choice]}
    if body.get("stream_options"):
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(steps)}
        yield last | own | {"usage": counts | {"total_tokens": len(prompt) + len(steps)}}
    yield None


def _message(body, prompt, steps, number):
    start, block, delta, *_, block_stop, end, stop = _captured("messages_stream.http")
    start["message"] |= {"id": f"msg-{number}", "usage": {"input_tokens": len(prompt)}}
    texts = [text for _, text, _ in steps if text]
    yield start
    if texts:
        yield block
        yield from (delta | {"delta": {"type": "text_delta", "text": text}} for text in texts)
        yield block_stop
    end["delta"]["stop_reason"] = "end_turn" if steps[-1][2] == "stop" else "max_tokens"
    end["usage"] |= {"cache_creation_input_tokens": len(prompt), "output_tokens": len(steps)}
    yield from (end, stop)


def _response(body, prompt, steps, number):
    texts = [text for _, text, _ in steps if text]
    captured = json.dumps(_captured("responses_stream.http"))
    captured = captured.replace('"Hello!"', json.dumps("".join(texts)))
    *opening, delta, _, text, part, item, end = json.loads(
        re.sub("(resp|msg)_", rf"\1_{number}", captured)
    )
    usage = {"input_tokens": len(prompt), "output_tokens": len(steps)}
    end["response"] |= {"usage": usage | {"total_tokens": len(prompt) + len(steps)}}
    events = [*opening, *(delta | {"delta": each} for each in texts), text, part, item, end]
    if not texts:
        end["response"] |= {"output": [], "status": "completed"}
        events = [*opening[:2], end]
    return [event | {"sequence_number": place} for place, event in enumerate(events)]
