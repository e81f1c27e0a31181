"""Starts backends and proxies for one test, and ends them after it."""

import asyncio
import contextlib
import inspect
import os
import re
import signal
import sys

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from lbproxy.app import Relay
from lbproxy.core import LocalCore
from lbproxy.proxy.server import listen
from lbproxy.settings import Settings
from tests.support.backend import Backend

CHAT = "/v1/chat/completions"
PATIENCE = 30
LBPROXY = (sys.executable, "-m", "lbproxy")


def chat(text="Hello", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


async def until(condition):
    """Wait for a state that has no event of its own, and return it."""
    async with asyncio.timeout(PATIENCE):
        while True:
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.01)


def clean_environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("LBPROXY_", "OTEL_"))}
    return inherited | variables


class Proxy:
    """A client of one proxy. `core` is set if it runs in this process, `process` if not."""

    def __init__(self, url, http, core=None, relay=None, process=None, log=None):
        self.url, self.http, self.core, self.process, self._log = url, http, core, process, log
        self.relay, self.admin = relay, {}
        self.port = int(url.rpartition(":")[2])

    @property
    def log(self):
        return self._log.read_text()

    async def open(self, body=None, path=CHAT, **options):
        """POST, and return the response as soon as its headers arrive."""
        if isinstance(body, bytes):
            return await self.http.post(self.url + path, data=body, **options)
        return await self.http.post(self.url + path, json=body or chat(), **options)

    async def post(self, body=None, path=CHAT, **options):
        response = await self.open(body, path, **options)
        response.body = await response.read()
        return response

    def begin(self, body=None, path=CHAT, **options):
        return asyncio.create_task(self.post(body, path, **options))

    async def get(self, path, **options):
        response = await self.http.get(self.url + path, **options)
        response.body = await response.read()
        return response

    async def where(self, body=None, path=CHAT, **options):
        response = await self.post(body, path, **options)
        assert response.status == 200, response.body
        return response.headers["x-lbproxy-backend"]

    async def raw(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(data)
        return reader, writer

    async def samples(self):
        page = (await self.get("/metrics", headers=self.admin)).body.decode()
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    async def metric(self, name, **labels):
        """The sum of the matching series of `lbproxy_<name>`."""
        samples = [s for s in await self.samples() if s.name == f"lbproxy_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def reaches(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await until(reached)


class Lab:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self._arrivals = asyncio.Queue()
        self._count = 0
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def backend(self, *, started=True, **options):
        backend = Backend(self._arrivals, **options)
        self._stack.callback(backend.close)
        return await backend.start() if started else backend

    async def backends(self, count, **options):
        return [await self.backend(**options) for _ in range(count)]

    async def arrival(self):
        """The next request to reach any backend."""
        return await asyncio.wait_for(self._arrivals.get(), PATIENCE)

    async def proxy(self, backends, **settings):
        """Run a proxy on this test's event loop. Settings go by their lower-case names."""
        # Request lines come from a thread, which pytest cannot capture between two tests.
        settings = Settings.from_values(_values(backends, {"log_level": "warning"} | settings))
        listener = listen("127.0.0.1", 0, settings.client_timeout)
        scheme = "https" if settings.tls_cert_file else "http"
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        core = LocalCore(settings)
        relay = Relay(settings, listener, core)
        core.fleet.abandon_listeners.append(relay.abandon)
        core.reloader.listeners.append(relay.configure)
        await core.start()
        self._stack.push_async_callback(core.close)
        await relay.start()
        self._stack.push_async_callback(relay.close)
        self._stack.push_async_callback(relay.drain, 0, 0)
        proxy = Proxy(url, self.http, core=core, relay=relay)
        proxy.settings, proxy.admin = settings, {"x-api-key": settings.admin_key or ""}
        return proxy

    async def process(self, backends, *, command=("serve",), env=None, program=LBPROXY, **settings):
        """Run a proxy as a user does, with its output in `log`."""
        values = _values(backends, {"port": 0} | settings)
        variables = {f"LBPROXY_{name.upper()}": value for name, value in values.items()}
        self._count += 1
        log = self._folder / f"proxy-{self._count}.log"
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *(*program, *command),
                env=clean_environment(**variables, **(env or {})),
                cwd=self._folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._stack.push_async_callback(_kill, process)

        def address():
            assert process.returncode is None, log.read_text()
            return re.search(r"(?:listening on|Dashboard:) (https?://[\d.]+:\d+)", log.read_text())

        proxy = Proxy((await until(address))[1], self.http, process=process, log=log)
        proxy.admin = {"x-api-key": values.get("admin_key", "")}
        return proxy


def _values(backends, settings):
    sources = " ".join(getattr(backend, "url", backend) for backend in backends)
    values = {"backends": sources, "health_interval": 0.05}
    if settings.keys() & {"api_keys", "api_keys_file"}:  # Or `where` and `metric` would not work.
        values |= {"hide_placement": False}
        values |= {} if "admin_key_file" in settings else {"admin_key": "scraper"}
    values |= settings
    return {name: str(value) for name, value in values.items() if value != ""}


async def _kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
