import asyncio
import json
from random import Random

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from lbproxy import Prompt
from lbproxy.vllm.decode import decode_object
from lbproxy.vllm.prompt_hash import BLOCK_CHARS, MEDIA_TOKENS, describe, hash_text


def of(**fields):
    return describe({"model": "m", **fields}, 256)


def read(body):
    return describe(asyncio.run(decode_object(body)), 256)


def user(content):
    return {"role": "user", "content": content}


def test_two_sdks_spellings_of_a_prompt_agree():
    one = b'{"model":"m","tools":[{"a":1,"b":2}],"messages":[{"role":"user","content":"\\u00e9"}]}'
    other = (
        '{ "temperature": 0, "messages": [{"content": [{"text": "é", "type": "text"}], '
        '"role": "user", "name": null}], "tools": [{"b": 2, "a": 1}], "model": "m" }'
    )
    assert read(one) == read(other.encode())


def test_billing_headers_and_cache_marks_are_left_out():
    def request(nonce, **mark):
        system = [{"text": f"x-anthropic-billing-header: {nonce}"}, {"text": "Be brief.", **mark}]
        return of(system=system, tools=[{"name": "f", **mark}], messages=[user("Hi")])

    assert request(1) == request(2, cache_control={"type": "ephemeral"})


@pytest.mark.parametrize(
    "change",
    [
        {"model": "n"},
        {"cache_salt": "s"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"tools": [{"name": "f"}]},
        {"system": "Be brief."},
    ],
)
def test_what_vllm_renders_first_changes_every_block_and_the_key(change):
    plain, changed = of(messages=[user("a" * 3000)]), of(messages=[user("a" * 3000)], **change)
    assert not set(plain.blocks) & set(changed.blocks)
    assert plain.prefix_key != changed.prefix_key


def test_the_key_ends_after_the_first_characters_of_the_first_user_turn():
    def key(text):
        return of(messages=[{"role": "system", "content": "s" * 9000}, user(text)]).prefix_key

    assert key("é" * 256 + "a") == key("é" * 256 + "b") != key("é" * 255 + "a")


def test_media_are_hashed_whole_and_count_at_a_nominal_size():
    one, other = (
        of(messages=[user([{"type": "image_url", "image_url": {"url": "a" * 99_999 + end}}])])
        for end in "12"
    )
    assert one.tokens == other.tokens == MEDIA_TOKENS
    assert one.blocks != other.blocks


@given(st.lists(st.text(max_size=40).map(lambda text: text * 60), min_size=2, max_size=6))
def test_a_conversations_chain_only_grows(texts):
    earlier, later = (of(messages=[*map(user, part)]) for part in (texts[:-1], texts))
    assert later.blocks[: len(earlier.blocks)] == earlier.blocks
    assert later.block_ends[: len(earlier.blocks)] == earlier.block_ends


@given(st.lists(st.text(min_size=1, max_size=12).map(lambda text: text * 100), min_size=1))
def test_plain_turns_hash_as_their_one_part_forms_do(texts):
    plain, parts = ([user(form(text)) for text in texts] for form in (str, lambda t: [{"text": t}]))
    assert of(messages=plain) == of(messages=parts)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_counts_in_the_size_and_in_no_hash(field):
    def turns(**reasoning):
        return [user("a"), {"role": "assistant", "content": "b", **reasoning}, user("c")]

    plain, thought = of(messages=turns()), of(messages=turns(**{field: "x" * 4000}))
    assert (thought.blocks, thought.prefix_key) == (plain.blocks, plain.prefix_key)
    assert thought.tokens == thought.block_ends[-1] == plain.tokens + 1000


def test_tokens_are_estimated_by_script():
    estimates = [of(messages=[user(char * 400), user(char * 4000)]).tokens for char in "aж漢"]
    assert estimates == [1100, 2200, 3300]


NAMES = st.sampled_from(
    [
        *("model", "messages", "prompt", "input", "system", "tools", "role", "content", "text"),
        *("type", "output", "tool_calls", "name", "priority", "max_tokens", "cache_salt"),
        *("documents", "function", "reasoning", "instructions"),
    ]
)
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
)
JSON = st.recursive(
    LEAVES | st.sampled_from(["user", "system", "assistant", "image", "long\n" * 300]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
)


@given(st.dictionaries(NAMES, JSON))
@example({"max_tokens": True, "model": "\ud83c"})
def test_any_json_object_gives_a_prompt_that_a_worker_can_send(fields):
    prompt = read(json.dumps(fields).encode())
    assert type(prompt.priority) is int
    prompt.priority %= 2**31  # The handler clips it.
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(prompt), type=Prompt) == prompt
    assert len(prompt.blocks) == len(prompt.block_ends)
    assert prompt.block_ends == sorted(set(prompt.block_ends))
    assert prompt.tokens >= max([1, *prompt.block_ends])


@pytest.mark.parametrize("unit", [b'{"role":"user","content":"a"},', b"[],", b"0,"])
def test_only_the_start_of_a_dense_body_is_decoded(unit):
    count = (12 << 20) // len(unit)
    body = b'{"messages":[%b0],"model":"m","stream":true}' % (unit * count)
    fields = asyncio.run(decode_object(body))
    assert (fields["model"], fields["stream"]) == ("m", True)
    assert len(fields["messages"]) < count / 20


@pytest.mark.parametrize("size", [9 << 20, 30 << 20])
def test_a_chat_that_gains_a_large_image_keeps_its_blocks(size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    options = {"model": "m", "reasoning_effort": "low", "chat_template_kwargs": {"a": 1}}
    turns = [user("a" * 5000), user([image])]
    short, long = (read(json.dumps({"messages": m} | options).encode()) for m in (turns[:1], turns))
    assert long.blocks[:-1] == short.blocks
    assert long.tokens == short.tokens + MEDIA_TOKENS


@pytest.mark.parametrize("row", ["1,2,3,4\n", '"a","b\\",[{}]\n'])
def test_punctuation_in_a_long_text_is_not_taken_for_json(row):
    messages = [user(row * 400_000)]
    assert read(json.dumps({"model": "m", "messages": messages}).encode()) == of(messages=messages)


@pytest.mark.parametrize("odd", ["NaN", '"\\ud800"'])
@pytest.mark.parametrize("bulk", ["0." + "1" * 90, '"' + "\\udc00" * 15 + '"'])
def test_a_large_body_with_what_only_python_reads_keeps_its_model(odd, bulk):
    body = f'{{"x":[{",".join([bulk] * 70_000)},{odd}],"model":"m"}}'
    assert read(body.encode()).model == "m"


@pytest.mark.parametrize("chars", [16_383, 16_384, 16_385, 32_768, 50_000])
def test_a_long_text_hashes_block_by_block_whether_or_not_it_was_seen_before(chars):
    text = Random(chars).randbytes(chars).hex()[:chars]
    for model in ("m", "m", "other"):
        digest, expected = hash_text(model) ^ 2, []
        for start in range(0, chars, BLOCK_CHARS):
            digest = xxh3_64_intdigest(
                text[start : start + BLOCK_CHARS].encode("utf-16-le"), digest
            )
            expected.append(digest)
        assert describe({"model": model, "prompt": text}, 256).blocks == expected
