"""Watches a Service's EndpointSlices, or pods by label: list, watch, and list again on 410."""

import asyncio
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from lbproxy.fleet.sources.addresses import KubernetesSource, Target, of_one_family
from lbproxy.upstream.endpoint import Endpoint

ACCOUNT_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
WATCH_SECONDS = 30  # The server ends a watch after this long; a silent one is cut a little later.
_GRACE_SECONDS = 10
_PAGE_ITEMS = 100  # Decoding more pods at once would block the event loop.

Resource = dict[str, Any]


class _Expired(Exception):
    """The server no longer has the version that the watch would start from."""


class Refused(OSError):
    """The API server answered with an error. `seconds` is its `Retry-After`."""

    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(message)
        self.seconds = int(retry_after) if retry_after.isdecimal() else 0


async def watch_kubernetes(source: KubernetesSource) -> AsyncGenerator[list[Target], None]:
    """Yield the ready backends after every change. Raises if the API server fails."""
    async with aiohttp.ClientSession() as http:
        api = _Api(http, source)
        while True:
            try:
                known, version = await api.read_all()
                while True:
                    yield _merged(known)
                    async for events in api.watch(version):
                        version = events[-1]["object"]["metadata"]["resourceVersion"]
                        if sum(_apply(source, event, known) for event in events):
                            yield _merged(known)
                    await asyncio.sleep(0.1)  # In case every watch ends at once.
            except _Expired:
                await asyncio.sleep(0.1)


class _Api:
    """The API server's list and watch calls for one source."""

    def __init__(self, http: aiohttp.ClientSession, source: KubernetesSource) -> None:
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        if not host:
            raise OSError("KUBERNETES_SERVICE_HOST is not set; k8s:// works inside a cluster")
        server = Endpoint(host, int(os.environ.get("KUBERNETES_SERVICE_PORT", "443")), tls=True)
        self._account = Path(os.environ.get("KUBERNETES_SERVICE_ACCOUNT_DIR", ACCOUNT_FOLDER))
        self._tls = ssl.create_default_context(cafile=self._account / "ca.crt")
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' CAs do not pass it.
        self._http, self._source = http, source
        if source.service:
            group, kind = "apis/discovery.k8s.io/v1", "endpointslices"
        else:
            group, kind = "api/v1", "pods"
        self._url = f"{server.url}/{group}/namespaces/{source.namespace}/{kind}"
        self._selector = source.selector or f"kubernetes.io/service-name={source.service}"

    async def read_all(self) -> tuple[dict[str, list[Target]], str]:
        known: dict[str, list[Target]] = {}
        query = {"limit": str(_PAGE_ITEMS)}
        while True:
            async with await self._get(query, _GRACE_SECONDS) as response:
                page = msgspec.json.decode(await response.read())
            known |= {_name(item): _targets(self._source, item) for item in page["items"] or ()}
            if not (more := page["metadata"].get("continue")):
                return known, page["metadata"]["resourceVersion"]
            query["continue"] = more

    async def watch(self, version: str) -> AsyncIterator[list[Resource]]:
        """Yield all events that have arrived, so that a rollout's burst is one change."""
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "true"}
        query["timeoutSeconds"] = str(WATCH_SECONDS)
        # A socket timeout, since a total one would also run while the caller handles an event.
        async with await self._get(query, WATCH_SECONDS + _GRACE_SECONDS) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                events = [msgspec.json.decode(line) for line in lines]
                for status in (event["object"] for event in events if event["type"] == "ERROR"):
                    if status.get("code") == 410:
                        raise _Expired
                    raise OSError(f"the watch failed: {status.get('message')}")
                if events:
                    yield events

    async def _get(self, query: dict[str, str], silence: float) -> aiohttp.ClientResponse:
        token = await asyncio.to_thread((self._account / "token").read_text)  # It rotates.
        response = await self._http.get(
            self._url,
            params={"labelSelector": self._selector, **query},
            headers={"Authorization": f"Bearer {token.strip()}"},
            ssl=self._tls,
            timeout=aiohttp.ClientTimeout(connect=_GRACE_SECONDS, sock_read=silence),
        )
        if response.status == 200:
            return response
        async with response:
            if response.status == 410:
                raise _Expired
            detail = " ".join((await response.text()).split())[:400]
        retry_after = response.headers.get("Retry-After", "")
        raise Refused(f"the API server answers {response.status}: {detail}", retry_after)


def _name(resource: Resource) -> str:
    return str(resource["metadata"].get("name"))


def _apply(source: KubernetesSource, event: Resource, known: dict[str, list[Target]]) -> bool:
    """Return whether the event changed anything."""
    if event["type"] == "BOOKMARK":
        return False
    name = _name(event["object"])
    before = known.pop(name, [])
    if event["type"] != "DELETED":
        known[name] = _targets(source, event["object"])
    return known.get(name, []) != before


def _merged(known: dict[str, list[Target]]) -> list[Target]:
    return of_one_family([target for name in sorted(known) for target in known[name]])


def _targets(source: KubernetesSource, resource: Resource) -> list[Target]:
    find = _slice_addresses if source.service else _pod_addresses
    return [Target(Endpoint(*address), source.options) for address in find(resource, source.port)]


def _slice_addresses(resource: Resource, wanted: str) -> Iterator[tuple[str, int]]:
    ports = [port for port in resource.get("ports") or () if port.get("port")]
    numbers = [port["port"] for port in ports if wanted in (port.get("name"), str(port["port"]))]
    if not numbers and wanted.isdecimal():
        # Slices hold the pods' ports. Any other number is the Service's own, if it has but one.
        numbers = [ports[0]["port"] if len(ports) == 1 else int(wanted)]
    for endpoint in resource.get("endpoints") or ():
        conditions = endpoint.get("conditions") or {}
        if numbers and conditions.get("ready") is not False and not conditions.get("terminating"):
            yield endpoint["addresses"][0], numbers[0]


def _pod_addresses(pod: Resource, wanted: str) -> Iterator[tuple[str, int]]:
    status = pod.get("status") or {}
    conditions = {each["type"]: each["status"] for each in status.get("conditions") or ()}
    if conditions.get("Ready") != "True" or pod["metadata"].get("deletionTimestamp"):
        return
    named = {
        port.get("name"): port["containerPort"]
        for kind in ("initContainers", "containers")  # A sidecar is among the first.
        for container in pod.get("spec", {}).get(kind) or ()
        for port in container.get("ports") or ()
    }
    if status.get("podIP") and (port := int(wanted) if wanted.isdecimal() else named.get(wanted)):
        yield status["podIP"], port
