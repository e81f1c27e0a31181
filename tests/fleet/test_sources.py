import asyncio
import contextlib
import json
import socket

import pytest

from lbproxy.fleet.pacer import Pacer
from lbproxy.fleet.sources import discovery
from lbproxy.fleet.sources.addresses import parse_source, parse_target
from tests.support.backend import DONE, TOKEN, answer, hold
from tests.support.lab import chat, until

ADMIN = {"Authorization": "Bearer boss"}


async def members(proxy):
    return {s.labels["backend"] for s in await proxy.samples() if "backend" in s.labels}


async def becomes(proxy, *backends):
    async def arrived():
        return await members(proxy) == {backend.url for backend in backends}

    await until(arrived)
    await proxy.reaches("backend_up", len(backends))


async def change(proxy, action, backend):
    return await proxy.post({"backend": backend}, f"/admin/{action}", headers=ADMIN)


async def test_a_file_is_followed_and_its_last_good_list_outlives_a_fault(lab, tmp_path, caplog):
    one, two = await lab.backends(2)
    listing = tmp_path / "backends"
    listing.write_text(f"# the fleet\n{one.url}  # first\n")
    proxy = await lab.proxy([f"file://{listing}"])
    assert await proxy.where() == one.url
    listing.unlink()
    await until(lambda: "last list stays" in caplog.text)
    listing.write_text(f"{two.url}\nnonsense\n")
    reads = len(one.reads)
    await until(lambda: len(one.reads) > reads + 20)
    assert (await proxy.where(), caplog.text.count("last list stays")) == (one.url, 1)
    listing.write_text(f"{two.url}\n")
    await becomes(proxy, two)
    reads, gone_at = len(two.reads), len(one.reads)
    await until(lambda: len(two.reads) > reads + 10)
    assert len(one.reads) == gone_at


async def test_dns_gives_a_backend_per_address_and_a_failure_keeps_them(lab, monkeypatch, caplog):
    first = await lab.backend()
    addresses, look_up = ["127.0.0.1"], discovery._look_up

    async def flaky(source):
        if not addresses:
            raise socket.gaierror("no such name")
        return await look_up(source)

    monkeypatch.setattr(discovery, "_look_up", flaky)
    proxy = await lab.proxy([f"dns+http://localhost:{first.port}?weight=2"])
    assert await proxy.where() == first.url
    assert proxy.core.fleet.by_name[first.url].backend.weight == 2
    addresses.clear()
    await until(lambda: "no such name" in caplog.text)
    assert await proxy.where() == first.url


async def test_a_name_with_a_and_aaaa_records_counts_once(monkeypatch):
    async def look_up(source):
        return [parse_target("[2001:db8::1]:80"), parse_target("192.0.2.1:80")]

    monkeypatch.setattr(discovery, "_look_up", look_up)
    async with contextlib.aclosing(discovery.listings(parse_source("dns+http://a"), 1)) as lists:
        assert [*map(str, await anext(lists))] == ["http://192.0.2.1"]


async def test_a_backend_that_leaves_and_rejoins_keeps_its_streams_and_its_count(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], admin_key="boss")
    call = proxy.begin(chat(stream=True))
    request = await lab.arrival()
    request.open_stream(TOKEN)
    await change(proxy, "remove", backend.url)
    assert (await members(proxy), (await proxy.post()).status) == (set(), 503)
    await change(proxy, "add", backend.url)
    assert await proxy.metric("backend_inflight") == 1
    request.end(DONE)
    assert (await call).body == TOKEN + DONE
    assert await proxy.metric("backend_inflight") == 0


async def test_the_admin_builds_a_fleet_from_nothing_and_drains_it(lab):
    one, two = await lab.backends(2)
    proxy = await lab.proxy([], admin_key="boss", strategy="round-robin")

    async def shares():
        places = [await proxy.where() for _ in range(6)]
        return [places.count(backend.url) for backend in (one, two)]

    await change(proxy, "add", f"{one.url}/v1")
    await change(proxy, "add", f"{two.url}?weight=2")
    assert await shares() == [2, 4]
    await change(proxy, "drain", two.url)
    assert await shares() == [6, 0]
    await change(proxy, "undrain", two.url)
    await change(proxy, "add", f"{two.url}?weight=0.5")
    assert await shares() == [4, 2]
    for action, backend, status in (
        ("add", "file:///x", 400),
        ("add", 5, 400),
        ("drain", "x:1", 404),
    ):
        response = await change(proxy, action, backend)
        assert json.loads(response.body)["error"]["code"] == response.status == status


@pytest.mark.parametrize("step", [1, 4], ids=["one by one", "all at once"])
async def test_replacing_every_backend_under_load_fails_no_request(lab, tmp_path, step):
    backends, listing = await lab.backends(8), tmp_path / "backends"
    listing.write_text("\n".join(backend.url for backend in backends[:4]))
    proxy, statuses, replacing = await lab.proxy([f"file://{listing}"]), [], True

    async def client():
        while replacing:
            statuses.append((await proxy.post(chat(str(len(statuses)), stream=True))).status)

    clients = asyncio.gather(*(client() for _ in range(8)))
    for start in range(step, 5, step):
        listing.write_text("\n".join(backend.url for backend in backends[start : start + 4]))
        await becomes(proxy, *backends[start : start + 4])
    await until(lambda: all(backend.requests for backend in backends[4:]))
    replacing = False
    await clients
    assert set(statuses) == {200}


@pytest.mark.parametrize("strategy", ["adaptive", "prefix-hash", "least-load", "round-robin"])
async def test_a_backend_that_joins_a_busy_fleet_is_eased_in(lab, strategy):
    *old, new = await lab.backends(3, behave=hold)
    proxy = await lab.proxy(old, admin_key="boss", strategy=strategy)

    async def send(numbers):
        calls = [proxy.begin(chat(str(number))) for number in numbers]
        return [(call, await lab.arrival()) for call in calls]

    open_calls = await send(range(60))
    await change(proxy, "add", new.url)
    open_calls += await send(range(60, 120))
    assert 0 < len(new.requests) < 20  # At full weight, its share would be 40.
    for _, request in open_calls:
        answer(request)
    await asyncio.gather(*(call for call, _ in open_calls))
    await until(lambda: proxy.core.fleet.by_name[new.url].backend.weight == 1)


async def test_reads_are_spaced_and_urgent_ones_go_first():
    pacer, order, loop = Pacer(), [], asyncio.get_running_loop()

    async def read(name):
        await pacer.turn(urgent=name == "urgent")
        order.append(name)

    started = loop.time()
    await asyncio.gather(*map(read, ["routine"] * 10 + ["urgent"]))
    assert order.index("urgent") == 1
    assert loop.time() - started >= 10 / 50


async def test_a_removal_lasts_until_no_source_lists_the_address(lab, tmp_path):
    removed, staying, joining = await lab.backends(3)
    listing = tmp_path / "backends"
    listing.write_text(f"{removed.url} {staying.url}")
    proxy = await lab.proxy([f"file://{listing}"], admin_key="boss")
    for action in ("add", "remove"):  # The admin's own listing must not keep the removal alive.
        await change(proxy, action, removed.url)
    for listed, in_fleet in [
        ((removed, staying, joining), (staying, joining)),
        ((staying,), (staying,)),
        ((removed,), (removed,)),
    ]:
        listing.write_text(" ".join(backend.url for backend in listed))
        await becomes(proxy, *in_fleet)
    assert await proxy.where() == removed.url
