"""Wherever a stream is cut or aborted, its client gets the uncut answer or an error."""

import asyncio
import json
from random import Random

import pytest

from tests.support.engine import fleet
from tests.support.lab import until
from tests.support.sdks import ERRORS, Sdks
from tests.support.writer import ARGUMENTS, Writer, encode

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # For completions.

TEXT = "A 🙂 {b}:\n\nc d"
ROUTES = ["chat", "completion", "message", "response"]
MODELS = {
    "continues": {},
    "ignores continue_final_message": {"continues": False},
    "ignores token ids": {"takes_ids": False},
    "starts over": {"takes_ids": False, "continues": False},
    "thinks aloud": {"parser": "qwen"},
    "thinks like gpt-oss": {"parser": "harmony", "continues": False},
    "swallows braces": {"parser": "json"},
    "calls a tool": {"calls_tool": True},
}
DIED = b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\n'
CUTS = [
    lambda request: request.drop(),
    lambda request: request.end(),
    lambda request: (request.chunks(b'data: {"cho'), request.drop()),
    lambda request: request.end(DIED),
]


def check_progress(sdks, uncut):
    """Even what came before an error must be right, and no tool call may have been whole."""
    for kind, got in sdks.progress.items():
        assert getattr(uncut, kind).startswith(got), kind


async def cut_everywhere(lab, route, writer, mode="auto", **options):
    """Return the share of cuts after which the answer was whole."""
    random = Random(route)
    proxy = await lab.proxy(await lab.backends(3, behave=writer), resume=mode)
    async with Sdks(proxy.url) as sdks:
        ask = getattr(sdks, route)
        uncut, whole = await ask(**options), []
        writer.cut = lambda request: random.choice(CUTS)(request)
        for count in range(1, writer.events):
            writer.cuts = [count, *random.choice([[], [], [random.randint(2, 4)]])]
            writer.one_by_one = random.random() < 0.5
            try:
                answer = await ask(**options)
            except ERRORS:
                check_progress(sdks, uncut)
                assert route != "chat" or sdks.progress["arguments"] != ARGUMENTS
                whole.append(False)
            else:
                assert answer == uncut, count
                whole.append(True)
    await proxy.reaches("backend_inflight", 0)
    assert await proxy.metric("errors_total", error="internal_error") == 0
    return sum(whole) / len(whole)


def model(name):
    writer = Writer(**MODELS[name])
    writer.text = TEXT
    return writer


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("route", ROUTES)
async def test_a_cut_anywhere_gives_the_uncut_answer_or_an_error(lab, route, name):
    share = await cut_everywhere(lab, route, model(name))
    if name in ("continues", "ignores continue_final_message"):
        assert share == 1


@pytest.mark.parametrize("usage", [True, False])
@pytest.mark.parametrize(
    "name", ["continues", "starts over", "thinks aloud", "thinks like gpt-oss"]
)
async def test_so_does_a_cut_in_a_chat_that_has_token_ids(lab, name, usage):
    share = await cut_everywhere(lab, "chat", model(name), "exact", usage=usage)
    if name == "continues" or (name == "thinks aloud" and not usage):
        assert share > 0.8


STOP = {"stop": ["{b}:\n\nc", "A 🙂 zzz"]}
REQUESTS = {
    "stop": STOP,
    "stop, shown": STOP | {"include_stop_str_in_output": True},
    "logprobs": {"logprobs": 1},
    "limit": {"limit": 7, "min_tokens": 5},
}


@pytest.mark.parametrize("mode", ["auto", "exact"])
@pytest.mark.parametrize("fields", REQUESTS)
@pytest.mark.parametrize("route", ["chat", "completion"])
async def test_every_field_of_a_resumed_answer_is_right(lab, route, fields, mode):
    assert await cut_everywhere(lab, route, model("continues"), mode, **REQUESTS[fields]) > 0.7


async def test_hidden_reasoning_stays_hidden_and_counted(lab):
    await cut_everywhere(lab, "chat", model("thinks like gpt-oss"), include_reasoning=False)


async def test_a_response_is_not_resumed_where_the_next_turn_would_miss_it(lab):
    writer = Writer(6, stores=True)
    proxy = await lab.proxy(await lab.backends(2, behave=writer))
    async with Sdks(proxy.url) as sdks:
        with pytest.raises(ERRORS):
            await sdks.response()
    assert len(writer.generations) == 1


@pytest.mark.parametrize("command", ["abort_requests", "pause", "sleep"])
@pytest.mark.parametrize("route", ROUTES)
async def test_an_admins_abort_anywhere_never_looks_like_an_ending(lab, route, command):
    writer = Writer(calls_tool=route != "completion")
    writer.text = "A b"
    proxy = await lab.proxy(await lab.backends(2, behave=writer), admin_key="boss")
    counts = range(len(encode(writer.script)))
    async with Sdks(proxy.url) as sdks:
        uncut = await getattr(sdks, route)()
        for count in counts if command == "abort_requests" else counts[::6]:
            writer.aborts, before = [count], len(writer.generations)
            call = asyncio.create_task(getattr(sdks, route)())
            await until(lambda: writer.stopped)
            await fleet(proxy, command, b"{}")
            try:
                assert (await call).finish == "abort"
            except ERRORS:
                assert route in ("message", "response") or not count
            check_progress(sdks, uncut)
            assert len(writer.generations) == before + 1
            await fleet(proxy, {"pause": "resume", "sleep": "wake_up"}.get(command, command), b"{}")
    assert await proxy.metric("backend_up") == 2


async def test_an_abort_by_id_marks_only_those_answers(lab):
    writer = Writer()
    proxy = await lab.proxy([await lab.backend(behave=writer)], admin_key="boss")
    writer.aborts = [3, 3]
    async with Sdks(proxy.url) as one, Sdks(proxy.url) as other:
        named = asyncio.create_task(one.response(request_id="resp_one"))
        spared = asyncio.create_task(other.response(request_id="resp_other"))
        await until(lambda: one.progress.get("text") and other.progress.get("text"))
        await fleet(proxy, "abort_requests", json.dumps({"request_ids": ["resp_one_0"]}).encode())
        with pytest.raises(ERRORS, match="administrator"):
            await named
        writer.abort()  # For the other, this is its natural end.
        assert (await spared).finish == "completed"


@pytest.mark.parametrize("route", ROUTES)
async def test_an_abort_before_the_first_token_moves_the_request(lab, route):
    writer = Writer()
    proxy = await lab.proxy(await lab.backends(2, behave=writer))
    async with Sdks(proxy.url) as sdks:
        uncut, writer.aborts = await getattr(sdks, route)(), [0]
        call = asyncio.create_task(getattr(sdks, route)())
        await until(lambda: writer.stopped)
        writer.abort()
        assert await call == uncut
