import pytest

from lbproxy.vllm.edit import set_fields
from lbproxy.vllm.forms import MAX_PARTS, decode_form

TYPE = b"multipart/form-data; boundary=XyZ"


def part(options, value=b"other"):
    return b"--XyZ\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (options, value)


def form(*parts):
    return b"".join(parts) + b"--XyZ--\r\n"


MODEL = part(b'name="model"', b"m")
FILE = part(b'name="file"; filename="a.wav"', b"\r\n--XyY\r\n" * 9000)


@pytest.mark.parametrize(
    "body",
    [
        form(FILE, MODEL),
        form(MODEL, part(b'name="Model"')),
        form(MODEL, part(b'name="file"; filename="a; name=model;"')),
        form(MODEL, part(b'filename="a name=model"; name="file"')),
        form(part(b'name="model"'), *[part(b'name="x"')] * (MAX_PARTS - 2), MODEL),
        form(part(b"name=model", b"m"), part(b"name=file; filename=a; filename*=utf-8''a")),
        b"A preamble\r\n" + form(MODEL, FILE),
    ],
    ids=["plain", "case", "in a filename", "filename first", "twice", ".NET", "preamble"],
)
async def test_the_model_is_the_one_that_vllm_takes(body):
    fields = await decode_form(TYPE, body)
    assert fields == {"model": "m", "stream": False}
    edited = set_fields(body, fields, {"model": "longer"})
    assert edited == body.replace(b"\r\n\r\nm\r\n", b"\r\n\r\nlonger\r\n")


async def test_one_edit_after_another_keeps_the_body_and_its_fields_alike():
    body = form(MODEL, FILE)
    fields = await decode_form(TYPE, body)
    body = set_fields(body, fields, {"stream": True, "model": "longer"})
    body = set_fields(body, fields, {"model": "n"})
    assert body == form(part(b'name="model"', b"n"), FILE, part(b'name="stream"', b"true"))
    assert fields == await decode_form(TYPE, body)


@pytest.mark.parametrize(
    "body",
    [
        form(MODEL, *[part(b'name="x"')] * MAX_PARTS, part(b'name="model"')),
        form(MODEL, part(b"name*=utf-8''model")),
        form(MODEL, part(b'name="x"\r\nContent-Disposition: form-data; name="model"')),
        form(MODEL, part(b'name="model"; filename="a"')),
        form(MODEL, part(b'name="model"', b"m" * 5000)),
        form(MODEL, part(b'name="x"', b"a\n" + part(b'name="model"').replace(b"\r", b""))),
        form(MODEL) + form(part(b'name="model"')),
        MODEL + part(b'name="model"'),
        b"{}",
    ],
    ids=["many", "extended", "two names", "file", "long", "bare LF", "epilogue", "no end", "JSON"],
)
async def test_a_form_that_leaves_doubt_is_not_read(body):
    assert await decode_form(TYPE, body) is None


async def test_a_boundary_is_found_across_any_two_slices():
    for padding in range(32_690, 32_720):
        body = form(part(b'name="file"; filename="a"', b"a" * (padding - 10)), MODEL)
        assert body[(await decode_form(TYPE, body)).model_span] == b"m"


async def test_flags_and_extra_arguments_are_read_as_vllm_reads_them():
    body = form(part(b'name="stream"', b"Yes"), part(b'name="vllm_xargs"', b'{"\\u0061": 1}'))
    assert await decode_form(TYPE, body) == {"stream": True, "vllm_xargs": {"a": 1}}
