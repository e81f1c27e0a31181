import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lbproxy.errors import ProxyError
from lbproxy.vllm.edit import set_fields, with_field, with_fields


@pytest.mark.parametrize(
    "template",
    [
        b'{ "model" :\t%b , "n": 1.0e0, "t": "\\u00e9 \xc3\xa9"}\n',
        b'{"metadata": {"model": "old"}, "text": "\\"model\\": \\"old\\"", "model": %b}',
        b'{"model": "first", "model": %b}',
    ],
)
def test_no_other_byte_changes(template):
    assert with_field(template % b'"old"', "model", "new") == template % b'"new"'
    assert with_field(template % b'"new"', "model", "new") == template % b'"new"'


@pytest.mark.parametrize(
    "body",
    [b"{}", b"\xef\xbb\xbf{ } ", b'{"a": NaN, "n": 1}', b'{"\\u006e": 1, "a": {"n": 1}}'],
)
def test_a_field_that_cannot_be_found_is_added_last(body):
    assert repr(json.loads(with_field(body, "n", 2))) == repr(json.loads(body) | {"n": 2})


@pytest.mark.parametrize("body", [b"", b"[{}]", "{}".encode("utf-16"), "{}".encode("utf-16-le")])
def test_anything_but_an_object_is_refused(body):
    with pytest.raises(ProxyError):
        with_field(body, "n", 2)


def test_several_fields_are_set_and_removed():
    body = b'{"a": [1.0,  "\\u00e9"], "b": 2, "c": 3}'
    edited = b'{"a":[1.0,  "\\u00e9"],"b":null,"d":[4]}'
    assert with_fields(body, {"b": None, "d": [4]}, without=["c", "e"]) == edited


names = st.sampled_from(["model", '"model', "a", '"model": 1', "}"])
values = st.recursive(names | st.integers() | st.none(), lambda v: st.dictionaries(names, v))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.dictionaries(names, values), names, st.sampled_from([None, 1]))
def test_only_the_top_level_field_changes(fields, value, indent):
    body = json.dumps(fields, indent=indent).encode()
    assert json.loads(with_field(body, "model", value)) == fields | {"model": value}


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.dictionaries(names, values | st.just(float("inf"))),
    st.dictionaries(st.sampled_from(["model", "a"]), values | st.booleans() | st.just(["\ud800"])),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
@example({"a": 1}, {"a": True}, "utf-8")
def test_a_body_and_its_fields_change_alike(fields, changes, encoding):
    expected = json.dumps(fields | changes, sort_keys=True)
    body = set_fields(json.dumps(fields).encode(encoding), fields, changes)
    assert json.dumps(json.loads(body), sort_keys=True) == expected
    assert json.dumps(fields, sort_keys=True) == expected
