"""k8s:// with traffic, against a fake API server: a real one refuses loopback endpoints."""

import asyncio
import contextlib
import json
import ssl

import pytest
import trustme
from aiohttp import web

from lbproxy.fleet.sources import discovery, kubernetes
from lbproxy.fleet.sources.addresses import parse_source
from tests.support.backend import DONE, TOKEN, answer, hold
from tests.support.lab import chat, until

SOURCE = "k8s://inference/vllm:http"


class FakeApi:
    """Serves the EndpointSlices of one Service."""

    def __init__(self):
        self.slices, self.watches = {}, []
        self.status, self.refusals, self.silent = 200, 0, False
        self.headers = {}

    def put(self, name, address, ports, **conditions):
        self.slices[name] = {
            "metadata": {"name": name, "resourceVersion": "1"},
            "ports": [{"name": port, "port": number} for port, number in ports.items()],
            "endpoints": [{"addresses": [address], "conditions": conditions}],
        }
        self.tell("MODIFIED", self.slices[name])

    def put_backend(self, backend, **conditions):
        self.put(str(backend.port), backend.host, {"http": backend.port}, **conditions)

    def tell(self, kind, resource):
        for watch in () if self.silent else self.watches:
            watch.put_nowait(json.dumps({"type": kind, "object": resource}).encode() + b"\n")

    async def handle(self, request):
        if self.status != 200:
            self.refusals += 1
            return web.Response(status=self.status, headers=self.headers)
        if "watch" not in request.query:
            items = list(self.slices.values())
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": items})
        self.watches.append(watch := asyncio.Queue())
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            line = await watch.get()
            await response.write(line[:20])
            await response.write(line[20:])


@pytest.fixture
async def api(tmp_path, monkeypatch):
    api, authority = FakeApi(), trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("token\n")
    runner = web.ServerRunner(
        web.Server(api.handle, handler_cancellation=True), shutdown_timeout=0.01
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(runner.addresses[0][1]))
    monkeypatch.setenv("KUBERNETES_SERVICE_ACCOUNT_DIR", str(tmp_path))
    yield api
    await runner.cleanup()


async def reached(proxy):
    return {await proxy.where(chat(str(n))) for n in range(8)}


async def watching(api, lab, backends):
    for backend in backends:
        api.put_backend(backend)
    proxy = await lab.proxy([SOURCE], strategy="round-robin")
    await until(lambda: api.watches)
    return proxy


async def test_a_terminating_pod_ends_its_stream_and_gets_no_more(api, lab):
    old, new = await lab.backend(behave=hold), await lab.backend()
    proxy = await watching(api, lab, [old])
    streamed = proxy.begin(chat(stream=True))
    request = await lab.arrival()
    request.open_stream(TOKEN)
    old.behave = answer

    api.put_backend(new, ready=True)
    await proxy.reaches("backend_up", 2)
    api.put_backend(old, ready=True, terminating=True)  # As with publishNotReadyAddresses.
    await proxy.reaches("backend_up", 0, backend=old.url)
    assert await reached(proxy) == {new.url}
    request.end(DONE)
    assert (await streamed).body == TOKEN + DONE


async def test_a_silent_watch_is_given_up(api, lab, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_SECONDS", -kubernetes._GRACE_SECONDS + 0.2)
    gone, staying = await lab.backends(2)
    proxy = await watching(api, lab, [gone, staying])
    assert await reached(proxy) == {gone.url, staying.url}

    api.silent = True
    api.put_backend(gone, ready=False)
    await proxy.reaches("backend_up", 0, backend=gone.url)
    assert await reached(proxy) == {staying.url}


async def test_an_outage_keeps_the_list_and_warns_once(api, lab, caplog):
    first, second = await lab.backends(2)
    proxy = await watching(api, lab, [first])
    api.status = 503
    api.tell("ERROR", {"code": 500, "message": "etcd is away"})
    await until(lambda: api.refusals >= 3)
    api.put_backend(second)
    assert await reached(proxy) == {first.url}
    (warning,) = (line for line in caplog.messages if SOURCE in line)
    assert "etcd is away" in warning

    api.status = 200
    await proxy.reaches("backend_up", 2)


async def test_the_proxy_starts_before_the_api_server(api, lab):
    backend = await lab.backend()
    api.put_backend(backend)
    api.status = 503
    proxy = await lab.proxy([SOURCE])
    assert (await proxy.get("/ready")).status == 503

    api.status = 200
    await proxy.reaches("backend_up", 1)
    assert await proxy.where() == backend.url


async def test_a_busy_api_server_is_asked_ever_more_slowly(api, monkeypatch):
    api.status, api.headers = 429, {"Retry-After": "4"}
    with pytest.raises(kubernetes.Refused) as refusal:
        await listed("http")
    outage, pauses = discovery._Outage(parse_source(SOURCE), 1), asyncio.Queue()
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "sleep", pauses.put)
        for _ in range(5):
            await outage.wait_after(refusal.value)
            outage.note_success()  # As when it can be listed, but not watched.
    for least in (4, 8, 16, 30, 30):
        assert least <= pauses.get_nowait() <= least * 1.2


async def test_a_port_that_a_sidecar_names_is_found(api):
    sidecar = {"restartPolicy": "Always", "ports": [{"name": "http", "containerPort": 8443}]}
    api.slices["pod"] = {
        "metadata": {"name": "pod"},
        "spec": {"initContainers": [sidecar], "containers": [{}]},
        "status": {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": "True"}]},
    }
    assert await listed("http?selector=a", service="") == ["http://192.0.2.1:8443"]


async def listed(port, service="/vllm"):
    source = parse_source(f"k8s://inference{service}:{port}")
    async with contextlib.aclosing(kubernetes.watch_kubernetes(source)) as watch:
        return [str(target) for target in await anext(watch)]


@pytest.mark.parametrize(
    ("ports", "wanted", "expected"),
    [
        ({"metrics": 9000, "http": 8000}, "http", ["http://192.0.2.1:8000"]),
        ({"metrics": 9000, "http": 8000}, "8000", ["http://192.0.2.1:8000"]),
        ({"": 8000}, "80", ["http://192.0.2.1:8000"]),
        ({"metrics": 9000}, "http", []),
    ],
)
async def test_ports(api, ports, wanted, expected):
    api.put("a", "192.0.2.1", ports)
    assert await listed(wanted) == expected


async def test_a_dual_stack_service_gives_each_pod_once(api):
    api.put("six", "2001:db8::1", {"http": 8000})
    assert await listed("http") == ["http://[2001:db8::1]:8000"]
    api.put("four", "192.0.2.1", {"http": 8000})
    assert await listed("http") == ["http://192.0.2.1:8000"]
