import itertools

import pytest

from tests.support.backend import answer, hold
from tests.support.lab import chat

RESPONSES = "/v1/responses"


@pytest.fixture
async def backends(lab):
    holders, numbers = {}, itertools.count()

    def store(request):
        wanted = request.json.get("previous_response_id") or "".join(request.target.split("/")[3:4])
        if wanted and holders.get(wanted) is not request.backend:
            return request.reply(404)
        if request.target != RESPONSES:
            return request.reply()
        name = f"resp_{next(numbers)}"
        holders[name] = request.backend
        if not request.json.get("stream"):
            return request.reply(body={"id": name})
        created = b'event: response.created\ndata: {"response":{"id":"%b"}}\n\n' % name.encode()
        request.open_stream(created, b"event: response.completed\ndata: {}\n\n")
        return request.end()

    return await lab.backends(4, behave=store)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("same_proxy", [True, False])
async def test_follow_ups_reach_the_holder(lab, backends, stream, same_proxy):
    proxy = await lab.proxy(backends, strategy="round-robin")
    holder = await proxy.where({"model": "m", "input": "Hi", "stream": stream}, RESPONSES)
    if not same_proxy:
        proxy = await lab.proxy(backends, strategy="round-robin")
    assert await proxy.where({"model": "m", "previous_response_id": "resp_0"}, RESPONSES) == holder
    assert (await proxy.get(f"{RESPONSES}/resp_0")).headers["x-lbproxy-backend"] == holder
    assert await proxy.where(b"", f"{RESPONSES}/resp_0/cancel") == holder
    asked_elsewhere = [len(backend.requests) for backend in backends if backend.url != holder]
    assert max(asked_elsewhere) <= (0 if same_proxy else 1)


async def test_an_unknown_id_is_searched_for_once(lab, backends):
    proxy = await lab.proxy(backends)
    assert {(await proxy.get(f"{RESPONSES}/resp_nope")).status for _ in range(5)} == {404}
    assert [len(backend.requests) for backend in backends] == [1] * 4


async def test_a_miss_is_forgotten_when_a_backend_returns_and_means_nothing_to_chat(lab, backends):
    await (await lab.proxy(backends[:1])).where({"model": "m"}, RESPONSES)
    backends[0].stop()
    proxy = await lab.proxy(backends)
    assert (await proxy.get(f"{RESPONSES}/resp_0")).status == 404
    backends[1].behave = backends[2].behave = backends[3].behave = answer
    await proxy.where(chat(previous_response_id="resp_0"))
    backends[1].behave = backends[2].behave = backends[3].behave = backends[0].behave
    await backends[0].start()
    await proxy.reaches("backend_up", 4)
    assert (await proxy.get(f"{RESPONSES}/resp_0")).status == 200


async def test_a_search_with_a_wrong_key_is_not_remembered_as_a_miss(lab, backends):
    holder = await (await lab.proxy(backends)).where({"model": "m"}, RESPONSES)
    proxy = await lab.proxy(backends)
    for backend in backends:
        backend.key = "k"
    assert (await proxy.get(f"{RESPONSES}/resp_0")).status == 401
    found = await proxy.get(f"{RESPONSES}/resp_0", headers={"Authorization": "Bearer k"})
    assert found.headers["x-lbproxy-backend"] == holder


async def test_a_follow_up_passes_the_bound_but_waits_at_the_cap_and_holds_up_nobody(lab, backends):
    proxy = await lab.proxy(backends, strategy="prefix-hash", max_backend_inflight=3)
    await proxy.where({"model": "m"}, RESPONSES)
    holder = (await lab.arrival()).backend
    holder.behave = hold
    calls = [
        proxy.begin(chat(previous_response_id="resp_0", priority=-1), RESPONSES) for _ in range(23)
    ]
    await proxy.reaches("queue_depth", 20)
    assert await proxy.metric("backend_inflight", backend=holder.url) == 3
    assert await proxy.where({"model": "m"}, RESPONSES) != holder.url
    for call in calls:
        call.cancel()


async def test_built_in_routes_come_before_extra_ones(lab):
    backends = await lab.backends(3, behave=lambda request: request.reply(404))
    backends[1].behave = lambda request: request.reply()
    proxy = await lab.proxy(backends, extra_routes="/v1/*")
    assert {(await proxy.get("/v1/responses/resp_1")).status for _ in range(6)} == {200}
