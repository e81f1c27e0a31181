import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbproxy.tenants.charge import estimate
from lbproxy.tenants.input_tokens import MEDIA_TOKENS
from lbproxy.vllm.decode import decode_object
from tests.support.lab import CHAT

TEXT = "abc " * 1000  # 1,000 tokens.
COMPLETIONS = "/v1/completions"


def charge(route, **fields):
    return estimate("a", route, fields, len(json.dumps(fields)))


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("route", "fields", "tokens"),
    [
        (CHAT, {"messages": [user(TEXT)]}, 1000),
        (CHAT, {"messages": [user("")] * 9000 + [user(TEXT * 100)]}, 170_000),
        (CHAT, {"messages": [user("a" * 40 + "漢" * 4000)]}, 3010),
        (CHAT, {"messages": [user("") | {"reasoning_content": TEXT}]}, 1000),
        (CHAT, {"messages": [user(TEXT) | {"type": "image"}]}, 1000),
        (CHAT, {"system": f"x-anthropic-billing-header{TEXT}"}, 1000),
        (
            CHAT,
            {"messages": [user([{"type": "image_url", "image_url": {"url": TEXT * 9}}])]},
            MEDIA_TOKENS,
        ),
        (CHAT, {"tools": [{"type": "image", "parameters": {TEXT: 1}}]}, 1000),
        (CHAT, {"chat_template_kwargs": {"a": TEXT}, "documents": [{"text": TEXT}]}, 2000),
        (f"{CHAT}/batch", {"messages": [[user(TEXT)]] * 3}, 3000),
        (COMPLETIONS, {"prompt": [TEXT] * 3, "messages": [user("")]}, 3000),
        (COMPLETIONS, {"prompt": [[0] * 500] * 2}, 1000),
        (COMPLETIONS, {"prompt_embeds": ["A" * 409_600] * 2}, 200),
        ("/v1/responses", {"system": "a", "instructions": TEXT, "input": TEXT}, 2000),
        (
            "/v1/messages",
            {"messages": [user([{"type": "tool_use", "input": {"source": TEXT}}])]},
            1000,
        ),
        ("/v2/embed", {"texts": [TEXT], "inputs": [{"content": [{"text": TEXT}]}]}, 2000),
        ("/score", {"text_1": TEXT, "text_2": [TEXT] * 3}, 6000),
        ("/score", {"data_1": [TEXT] * 2, "data_2": [TEXT] * 2}, 4000),
        ("/rerank", {"query": TEXT, "documents": ["", "", ""]}, 3000),
        ("/generative_scoring", {"query": [0] * 500, "items": [[0] * 500] * 3}, 3000),
    ],
)
def test_all_input_counts(route, fields, tokens):
    assert charge(route, **fields).input == pytest.approx(tokens, rel=0.04)


@pytest.mark.parametrize(
    ("route", "fields", "tokens"),
    [
        (CHAT, {}, 256),
        (CHAT, {"max_tokens": 100, "n": 8}, 800),
        (CHAT, {"max_tokens": "100", "n": 8.0}, 800),
        (CHAT, {"max_tokens": 32_000}, 4096),
        (CHAT, {"min_tokens": 1000, "max_output_tokens": 1}, 1000),
        (CHAT, {"max_tokens": 9, "documents": [{}, {}]}, 9),
        (f"{CHAT}/batch", {"messages": [[user("a")]] * 3, "max_tokens": 100}, 300),
        (
            COMPLETIONS,
            {"prompt": ["a"] * 3, "n": 2, "max_tokens": 9, "max_completion_tokens": 1},
            54,
        ),
        (COMPLETIONS, {"prompt": [1, 2, 3], "max_tokens": 9}, 9),
        ("/inference/v1/generate", {"sampling_params": {"n": 3, "max_tokens": 9}}, 27),
        ("/invocations", {"prompt": "a", "max_tokens": 9}, 9),
        ("/v2/embed", {"texts": ["a"], "max_tokens": 9}, 0),
    ],
)
def test_all_sequences_count(route, fields, tokens):
    assert charge(route, **fields).output == tokens


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}


@pytest.mark.parametrize(
    ("fields", "tokens", "sequences"),
    [
        ({"prompt": [[7] * 1000] * 900}, 900_000, 900),
        ({"messages": [user([IMAGE] * 36), user(TEXT * 100)]}, 135_000, 1),
    ],
    ids=["token ids", "images"],
)
async def test_a_body_that_is_read_in_outline_counts_whole(fields, tokens, sequences):
    body = json.dumps(fields).encode()
    outline = await decode_object(body)
    assert outline != fields
    charged = estimate("a", COMPLETIONS, outline, len(body))
    assert (charged.input, charged.sequences) == pytest.approx((tokens, sequences), rel=0.04)


NAMES = st.sampled_from(
    [
        "messages",
        "content",
        "role",
        "type",
        "output",
        "data",
        "query",
        "items",
        "documents",
        "system",
        "tools",
        "images",
        "n",
        "prompt_embeds",
        "max_tokens",
        "sampling_params",
        "image_url",
    ]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "\ud800"])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(NAMES, v, max_size=3), max_leaves=8
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(NAMES, VALUES), st.sampled_from([COMPLETIONS, "/inference/v1/generate"]))
def test_no_other_field_shrinks_the_charge_for_a_prompt(fields, route):
    charged = charge(route, **fields, prompt=TEXT)
    assert 1000 <= charged.input <= charged.tokens < 2**40
