import json
from codecs import BOM_UTF8

import pytest

from lbproxy.vllm.decode import PartialFields, decode_object

DENSE = b'"x":[%b0]' % (b"[]," * 200_000)


@pytest.mark.parametrize("mark", [b"", BOM_UTF8], ids=["plain", "byte order mark"])
async def test_partial_fields_have_the_options_as_python_reads_them(mark):
    options = b'"priority":1,"model":"a","mod\\u0065l":"b","n":"8",%b,"priority":-5' % DENSE
    body = b'%b{%b,"metadata":{"model":"c"},"request_id":"r"}' % (mark, options)
    partial, whole = await decode_object(body), json.loads(body)
    assert isinstance(partial, PartialFields) and partial.is_exact
    assert partial == {name: whole[name] for name in ("priority", "model", "n", "request_id")}


async def test_long_prompt_fields_hide_no_option():
    long = json.dumps("a b" * 100_000).encode()
    body = b'{"chat_template":%b,"system":%b,%b,"previous_response_id":"r"}' % (long, long, DENSE)
    assert (await decode_object(body))["previous_response_id"] == "r"


async def test_partial_fields_say_if_values_had_to_be_replaced():
    partial = await decode_object(b'{"model":"m",%b,"y":NaN}' % DENSE)
    assert (partial, partial.is_exact) == ({"model": "m"}, False)


@pytest.mark.parametrize(
    ("start", "unit", "count", "end"),
    [
        (b'{"model":"', b"m", 300_000, b'",%b}' % DENSE),
        (b'{"x":"', b"\\u6f22", 8_000_000, b'"}'),
        (b'{"x":', b" ", 30_000_000, b"0}"),
    ],
    ids=["long option", "escapes", "blanks"],
)
async def test_what_would_stop_the_loop_for_long_is_not_read(start, unit, count, end):
    assert await decode_object(start + unit * count + end) is None


async def test_the_longest_contexts_are_decoded_whole():
    turn = {"role": "user", "content": [{"type": "text", "text": 'print("é")\n' * 100}]}
    for fields in ({"prompt": [*range(250_000)]}, {"messages": [turn] * 4000}):
        decoded = await decode_object(json.dumps(fields).encode())
        assert type(decoded) is dict and decoded == fields
