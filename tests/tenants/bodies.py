"""Seeded request bodies that try to get past a tenant's terms, and how vLLM reads each."""

import json
from codecs import BOM_UTF8
from email import message_from_bytes

from pydantic import TypeAdapter

from tests.support.lab import CHAT

UPLOAD = "/v1/audio/transcriptions"
GENERATION = (CHAT, "/v1/completions", "/v1/responses", "/v1/messages")
PADDING = '"padding":' + " " * 4_000_000 + "0"  # With this, a body is read only in outline.


def json_body(random, route, allowed, forbidden):
    def either(*values):
        return random.choice(values)

    turns = [{"role": "user", "content": either("Hi", "Hi", "", [])}]
    members = {
        CHAT: [("messages", turns), ("max_tokens", 2)],
        f"{CHAT}/batch": [("messages", [turns, turns]), ("max_tokens", 2)],
        "/v1/messages": [("messages", turns), ("max_tokens", 2)],
        "/v1/responses": [("input", either("Hi", turns)), ("max_output_tokens", 2)],
        "/v1/completions": [("prompt", either("Hi", [1, 2], ["a", "b"])), ("max_tokens", 2)],
    }.get(route, [("input", "Hi")])
    members.append(("model", allowed))
    tricks = {
        "model": (forbidden, allowed, allowed, "", None, [allowed]),
        "Model": (forbidden,),
        "priority": (-5, "-5", -5.0, True, None, " -5", "-0_5", 20),
        "stream": (True, True, True, "true", "yes", 1, 1.0, False),
        "stream_options": ({"include_usage": False}, {"include_usage": "no"}, {}, None),
        "stream_interval": (100_000,),
        "cache_salt": ("mine", "", None),
        "metadata": ({"model": allowed, "priority": "10", "cache_salt": "x"},),
        "temperature": (0, float("nan")),
        "kv_transfer_params": (None, None, {"do_remote_decode": True}),
    }
    names = random.choices([*tricks, "stream", "stream", "priority"], k=random.randint(1, 4))
    members += [(name, random.choice(tricks[name])) for name in names]
    random.shuffle(members)

    def key(name):
        return either(f'"{name}"', f'"{name}"', f'"\\u{ord(name[0]):04x}{name[1:]}"')

    texts = [f"{key(name)}{either(':', ' : ')}{json.dumps(value)}" for name, value in members]
    if random.random() < 0.06:
        texts.insert(random.randrange(len(texts)), PADDING)
    text = f"{either('', ' ')}{{{','.join(texts)}}}{either('', chr(10))}"
    return either(*[text.encode()] * 8, BOM_UTF8 + text.encode(), text.encode("utf-16"))


def form_body(random, allowed, forbidden):
    def part(options, value):
        return f"--B\r\nContent-Disposition: form-data; {options}\r\n\r\n{value}\r\n"

    tricks = (
        part('name="model"', forbidden),
        part('name="Model"', allowed),
        part("NAME=model", forbidden),
        part('filename="a name=model;"; name="x"', allowed),
        part("name*=utf-8''model", forbidden),
        part('name="x"', "") * 260,
    )
    parts = [part('name="file"; filename="a.wav"', "RIFF"), part('name="model"', allowed)]
    parts += random.choices(tricks, k=random.randint(0, 2))
    random.shuffle(parts)
    return f"{''.join(parts)}--B--\r\n".encode()


def form_of(request):
    head, fields = f"Content-Type: {request.header('content-type')[0]}\r\n\r\n".encode(), {}
    for part in message_from_bytes(head + request.body).get_payload():
        name = part.get_param("name", header="content-disposition")
        fields[name[2] if isinstance(name, tuple) else name] = part.get_payload()
    return fields


def as_vllm_reads(request):
    """The fields of a request that a backend got. Raises ValueError where vLLM answers 400."""
    if request.target == UPLOAD:
        return {"model": form_of(request).get("model")}
    fields = json.loads(request.body)
    flag = TypeAdapter(bool | None).validate_python
    priority = TypeAdapter(int).validate_python(fields.get("priority", 0))
    if request.target in GENERATION and request.header("x-vllm-priority"):
        priority = int(request.header("x-vllm-priority")[0])
    stream = request.target in GENERATION and flag(fields.get("stream"))
    asks_for_usage = flag((fields.get("stream_options") or {}).get("include_usage"))
    return fields | {"priority": priority, "stream": stream, "asks_for_usage": asks_for_usage}
