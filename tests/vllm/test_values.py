import pytest
from pydantic import TypeAdapter

from lbproxy.vllm.values import as_flag, clean_name

WORDS = [
    "1",
    "0",
    "true",
    "false",
    "t",
    "f",
    "yes",
    "no",
    "y",
    "n",
    "on",
    "off",
    "2",
    "1.0",
    "nein",
]
SPELLINGS = [*WORDS, *map(str.upper, WORDS), "True", " true", ""]


@pytest.mark.parametrize(
    "value", [*SPELLINGS, True, False, 1, 0, 2, 1.0, 0.5, None, [], {}], ids=repr
)
def test_a_flag_is_read_as_vllms_own_library_reads_it(value):
    try:
        expected = TypeAdapter(bool).validate_python(value)
    except ValueError:
        expected = None
    assert as_flag(value) is expected


def test_a_name_is_short_and_can_be_encoded():
    assert clean_name("é\ud800" + "x" * 5000) == "é?" + "x" * 1022
