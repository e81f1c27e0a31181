import asyncio
import contextlib
import json
import signal
import socket
from functools import partial

import msgspec
import pytest

from lbproxy.fleet.fleet import Scope
from lbproxy.replicas import Update, connect
from lbproxy.scheduler.load import Load
from lbproxy.tools.check.findings import try_redis
from tests.admin.control import ADAPTER, LOAD, CachingEngine, delay
from tests.support.agents import Agents, small_server
from tests.support.backend import answer, hold
from tests.support.engine import engines, fleet
from tests.support.lab import chat, until
from tests.support.tls import plain_authority

pytestmark = pytest.mark.services


class RedisServer:
    def __init__(self, path):
        self._path, self.url = path, f"unix://{path}"

    async def start(self, *more):
        options = ("--port", "0", "--unixsocket", self._path, "--save", "", "--loglevel", "warning")
        self.process = await asyncio.create_subprocess_exec(
            "redis-server", *options, *more, cwd=self._path.parent
        )

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()


@pytest.fixture
async def redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("r") / "s")
    await server.start()
    yield server
    await server.kill()


async def replica(lab, backends, redis, **settings):
    proxy = await lab.process(backends, redis_url=redis.url, strategy="adaptive", **settings)
    await until(lambda: "Sharing load" in proxy.log)
    return proxy


async def test_replicas_see_each_others_load_and_placements(lab, redis):
    backends = await lab.backends(8, behave=hold)
    one, two = [await replica(lab, backends, redis) for _ in range(2)]
    body = chat("a" * 8000, stream=True)
    call = one.begin(body, headers={"x-session-id": "off the ring's own choice"})
    request = await lab.arrival()
    await two.reaches("backend_load", 1, backend=request.backend.url)
    assert await two.metric("backend_inflight") == 0
    answer(request)
    await call
    await two.reaches("backend_load", 0)
    for backend in backends:
        backend.behave = answer
    response = await two.post(body)
    assert response.headers["x-lbproxy-backend"] == request.backend.url
    assert response.headers["x-lbproxy-reason"] == "cache"


async def test_replicas_count_each_others_conversations(lab, redis):
    async with small_server() as url:
        proxies = [await replica(lab, [url], redis) for _ in range(3)]
        agents = Agents(proxies, stream=True)

        # Each replica learns the cache's size for itself, and the one with the smallest estimate
        # may hold all who wait.
        async def at_any(metric, **labels):
            return any([await proxy.metric(metric, **labels) for proxy in proxies])

        await until(partial(at_any, "cache_waiting"))
        await until(partial(at_any, "route_decisions_total", reason="room"))

        async def counts_all_nine(proxy):
            [cache] = json.loads((await proxy.get("/admin/status")).body)["caches"]
            return cache["working_set"] // 5000 == 9

        for proxy in proxies:
            await until(partial(counts_all_nine, proxy))
        agents.going_on = False
        await agents.done
    assert set(agents.statuses) == {200}


async def test_a_silent_replicas_load_expires(lab, redis):
    backends = [await lab.backend(behave=hold)]
    one, two = [await replica(lab, backends, redis) for _ in range(2)]
    call = one.begin()
    await two.reaches("backend_load", 1)
    assert await two.metric("peers") == 1
    one.process.kill()
    await two.reaches("backend_load", 0)
    assert await two.metric("peers") == 0
    await asyncio.gather(call, return_exceptions=True)


async def test_killing_redis_under_load_fails_no_request_and_replicas_rejoin(lab, redis):
    backends = await lab.backends(2)
    proxies = [await replica(lab, backends, redis) for _ in range(2)]
    statuses, running = [], True

    async def client(proxy):
        while running:
            statuses.append((await proxy.post(chat(str(len(statuses)), stream=True))).status)

    clients = asyncio.gather(*map(client, proxies * 2))
    await until(lambda: len(statuses) > 100)
    await redis.kill()
    await until(lambda: all("carries on alone" in proxy.log for proxy in proxies))
    alone_from = len(statuses)
    await until(lambda: len(statuses) > alone_from + 100)
    await redis.start()
    await until(lambda: all(proxy.log.count("Sharing load") == 2 for proxy in proxies))
    running = False
    await clients
    assert set(statuses) == {200}
    assert not any("Traceback" in proxy.log for proxy in proxies)


async def test_replicas_share_a_limit_and_no_request_waits_for_redis(lab, redis, tmp_path):
    (tmp_path / "tenants").write_text("[tenants.default]\nrequests_per_minute = 10")
    backends, settings = await engines(lab, 1), {"tenants_file": "tenants", "admin_key": "boss"}
    one, two = [await replica(lab, backends, redis, **settings) for _ in range(2)]
    for _ in range(8):
        await one.where()
    await fleet(one, "pause")
    await two.reaches("backend_on_hold", 1)  # News comes in order, so the charges are in.
    await fleet(two, "resume")
    redis.process.send_signal(signal.SIGSTOP)
    assert [(await two.post()).status for _ in range(3)] == [200, 200, 429]


async def test_replicas_share_a_limit_on_open_requests_which_end_with_their_replica(
    lab, redis, tmp_path
):
    (tmp_path / "tenants").write_text("[tenants.default]\nmax_open_requests = 1")
    backend = await lab.backend(behave=hold)
    one, two = [await replica(lab, [backend], redis, tenants_file="tenants") for _ in range(2)]
    call = one.begin()
    await lab.arrival()
    await two.reaches("backend_load", 1)
    backend.behave = answer
    assert (await two.post()).status == 429
    call.add_done_callback(lambda call: call.exception())
    one.process.kill()
    await two.reaches("backend_load", 0)
    assert (await two.post()).status == 200


async def test_one_call_pauses_all_replicas_and_a_new_one_learns_of_it(lab, redis):
    servers = first, _ = await engines(lab, 2)
    one = await replica(lab, servers, redis, admin_key="boss")
    await fleet(one, "pause")
    await fleet(one, "v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": "/1"})
    two = await replica(lab, servers, redis, admin_key="boss")
    await two.reaches("backend_on_hold", 2)
    waiting = one.begin(chat(model="tuned"))
    await one.reaches("queue_depth", 1)
    await fleet(two, "resume")
    assert (await waiting).status == 200

    one.process.kill()
    first.backend.models = ["m"]
    await until(lambda: first.backend.models == ["m", "tuned"])


async def two_replicas(lab, servers, redis):
    """The second runs in this process."""
    one = await replica(lab, servers, redis, admin_key="boss")
    two = await lab.proxy(servers, redis_url=redis.url)
    for proxy in (one, two):
        await proxy.reaches("peers", 1)
    return one, two


async def test_another_replica_waits_for_a_replaced_adapters_reset(lab, redis):
    engine = CachingEngine(await lab.backend())
    one, two = await two_replicas(lab, [engine], redis)
    await fleet(one, LOAD, ADAPTER)
    await two.where(body := chat("a" * 8000, model="tuned"))
    engine.busy, resets = True, delay(engine, "/reset_prefix_cache?")
    call = asyncio.create_task(fleet(one, LOAD, ADAPTER | {"load_inplace": True}))
    (reset,) = await until(lambda: resets)
    await two.reaches("backend_on_hold", 1)
    waiting = two.begin(body)
    await two.reaches("queue_depth", 1)
    reset()
    assert (json.loads((await waiting).body), (await call)[0]) == ({"weights": 2}, 200)
    assert await two.metric("backend_predicted_cached_tokens_total") == 0


async def test_another_replica_routes_an_adapter_before_it_has_read_the_list_again(lab, redis):
    (engine,) = await engines(lab, 1)
    one = await replica(lab, [engine], redis, admin_key="boss")
    two = await lab.proxy([engine], redis_url=redis.url, health_interval=600)
    await two.reaches("peers", 1)
    await fleet(one, LOAD, ADAPTER)
    await until(lambda: "tuned" in two.core.fleet.catalog.named)
    assert await two.where(chat(model="tuned")) == engine.url


async def test_another_replica_hears_of_an_abort_twice(lab, redis):
    (engine,) = await engines(lab, 1)
    one, two = await two_replicas(lab, [engine], redis)
    notices, answers = [], delay(engine, "/abort_requests")
    two.core.fleet.abandon_listeners.append(lambda *notice: notices.append(notice))
    call = asyncio.create_task(fleet(one, "abort_requests", {"request_ids": ["resp_1"]}))
    await until(lambda: answers and notices)
    answers[0]()
    await call
    await until(lambda: notices == 2 * [(engine.url, Scope.ABORTED, ("resp_1",))])


async def test_requests_do_not_wait_for_the_call_of_a_replica_that_has_died(lab, redis):
    (engine,) = await engines(lab, 1)
    one, two = await two_replicas(lab, [engine], redis)
    delay(engine, "/abort_requests")
    call = asyncio.create_task(fleet(one, "abort_requests", b"{}"))
    await two.reaches("backend_on_hold", 1)
    one.process.kill()
    assert await two.where() == engine.url
    await asyncio.gather(call, return_exceptions=True)


async def test_a_peers_impossible_load_is_ignored(lab, redis):
    backend = await lab.backend()
    proxy = await replica(lab, [backend], redis)
    client, channel = connect(redis.url)
    async with client:
        for peer, load in (("odd", (-5, 0)), ("odder", (1, -9)), ("sound", (7, 0))):
            update = Update(peer, {backend.url: Load(*load)}, [], None, {}, [], {}, False)
            await client.publish(channel, msgspec.msgpack.encode(update))
    await proxy.reaches("backend_load", 7)
    assert (await proxy.metric("peers"), await proxy.where()) == (1, backend.url)


async def test_a_read_replica_gets_a_warning(lab, redis):
    nobody = await lab.backend(started=False)
    await redis.kill()
    await redis.start("--replicaof", "127.0.0.1", str(nobody.port))
    assert "read replica" in (await replica(lab, [await lab.backend()], redis)).log
    assert "read replica" in await try_redis(redis.url)


async def test_a_cluster_works_with_any_database_number(lab, redis):
    await redis.kill()
    await redis.start(
        "--bind", "127.0.0.1", "--cluster-enabled", "yes", "--cluster-port", str(unused_port())
    )
    redis.url += "?db=1"
    backends = [await lab.backend()]
    one, _ = [await replica(lab, backends, redis) for _ in range(2)]
    await one.reaches("peers", 1)


async def test_tls_takes_a_plain_private_ca_and_checks_the_name(redis, tmp_path):
    authority, chain = plain_authority(tmp_path, "IP:127.0.0.1")
    port = str(unused_port())
    await redis.kill()
    await redis.start(
        *("--bind", "127.0.0.1", "--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", chain, "--tls-key-file", chain),
    )

    async def works():
        return await try_redis(f"rediss://127.0.0.1:{port}?ssl_ca_certs={authority}") is None

    await until(works)
    assert "mismatch" in await try_redis(f"rediss://localhost:{port}?ssl_ca_certs={authority}")


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]
