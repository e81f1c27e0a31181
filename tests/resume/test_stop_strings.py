from random import Random

import pytest

from lbproxy.resume.stop_strings import StopStrings


@pytest.mark.parametrize("includes_stop", [False, True])
def test_the_stop_found_across_a_cut_is_the_one_that_a_search_of_all_the_text_finds(includes_stop):
    random = Random(1)
    for _ in range(2000):
        text, *stops = ("".join(random.choices("ab", k=k)) for k in (14, 4, 5))
        ends = [(text.find(stop) + len(stop), stop) for stop in stops if stop in text]
        end, stop = min(ends, key=lambda each: each[0], default=(len(text), None))
        expected = text[: end if includes_stop or not stop else end - len(stop)]
        at = random.randrange(max(1, end - 4))
        search, shown = StopStrings(stops, text[:at], includes_stop), text[:at]
        while at < len(text) and search.found is None:
            piece = text[at : at + random.randint(1, 3)]
            at += len(piece)
            shown += search.feed(piece, is_last=at == len(text))
        assert (shown, search.found) == (expected, stop)
