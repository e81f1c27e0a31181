"""Changes to a plain chat, and whether vLLM refuses it. tests/real_vllm checks them there."""

REFUSED = [
    {"messages": None},
    {"messages": []},
    {"messages": "Hello"},
    {"messages": [{"content": "Hello"}]},
    {"messages": [{"role": "user", "content": 7}]},
    {"tools": "all"},
    {"max_tokens": 0},
    {"max_tokens": "many"},
    {"max_tokens": 10**7},
    {"n": 0},
    {"temperature": -1},
    {"top_p": 1.5},
    {"presence_penalty": 3},
    {"stream_options": {"include_usage": True}},
]
SERVED = [
    {},
    {"max_tokens": "1", "temperature": 0, "top_p": 1, "tools": None, "unknown": 1},
    {"messages": [{"role": "user", "content": ""}]},
]
BODIES = [*((each, True) for each in REFUSED), *((each, False) for each in SERVED)]
