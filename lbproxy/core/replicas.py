"""Tells other replicas our load and placements through Redis, and takes in theirs.

It is all publish and subscribe, in the background: Redis stores nothing and no request waits for
it. Each update carries the sender's whole load, so a lost one is made good by the next.
"""

import asyncio
import contextlib
import logging
import ssl
import uuid
from collections import deque
from typing import Annotated

import msgspec
from redis import VERSION, ResponseError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from lbproxy.core.contract import Outcome, Record
from lbproxy.fleet.fleet import Fleet
from lbproxy.routing.lease import Lease
from lbproxy.routing.prompt import Prompt

log = logging.getLogger(__name__)

CHANNEL = "lbproxy:1"  # Replicas that would not understand each other use different channels.
MIN_GAP = 0.005  # Between updates; longer for a large fleet, whose updates cost more.
GAP_PER_BACKEND = 0.000_05
POLL_SECONDS = 0.02
HEARTBEAT_SECONDS = 0.5
EXPIRY_SECONDS = 2.0
RECONNECT_SECONDS = 0.5
MAX_UNSENT = 2000

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]
Loads = dict[str, tuple[_Count, _Count]]
"""Open requests and pending tokens, by backend name."""


class Placement(msgspec.Struct, array_like=True, gc=False):
    backend: str
    tokens: _Count
    blocks: list[int]
    block_ends: list[_Count]


class Update(msgspec.Struct):
    replica: str
    loads: Loads
    placements: list[Placement]


def connect(url: str) -> tuple[Redis, str]:
    """Return a client, and the deployment's channel."""
    redis = Redis.from_url(
        url,
        socket_timeout=EXPIRY_SECONDS,
        socket_connect_timeout=EXPIRY_SECONDS,
        retry=Retry(NoBackoff(), 0),
    )
    options = redis.connection_pool.connection_kwargs
    if url.startswith("rediss:"):
        options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
        if "ssl_ca_certs" in options and VERSION >= (7,):  # A plain private CA does not pass it.
            options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
    # The database number keeps deployments apart. Channels ignore it, and a cluster has only 0.
    return redis, f"{CHANNEL}:{options.pop('db', 0)}"


async def one_way_warning(redis: Redis) -> str | None:
    with contextlib.suppress(ResponseError):  # A managed Redis may forbid INFO.
        info = await redis.info()
        if info.get("role") == "slave" and not info.get("cluster_enabled"):
            return "Redis is a read replica, which passes nothing on to its primary. Name that."
    return None


class Replicas:
    def __init__(self, url: str, fleet: Fleet) -> None:
        self._url, self._fleet = url, fleet
        self._id = uuid.uuid4().hex
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[Placement] = deque(maxlen=MAX_UNSENT)
        self._news = asyncio.Event()
        self._peers: dict[str, tuple[float, Loads]] = {}
        self._connected: bool | None = None
        fleet.scheduler.peers = 0

    def placed(self, prompt: Prompt, lease: Lease, after: Outcome | None) -> None:
        if prompt.blocks:
            name = lease.backend.name
            self._unsent.append(Placement(name, prompt.tokens, prompt.blocks, prompt.block_ends))
        self._news.set()

    def finished(self, prompt: Prompt | None, record: Record) -> None:
        self._news.set()

    async def run(self) -> None:
        while True:
            try:
                await self._exchange()
            except* Exception as errors:  # A bad option in the URL shows only here, as a TypeError.
                if self._connected is not False:
                    cause = str(errors.exceptions[0]) or "it does not answer"
                    log.warning("Redis is unavailable; this replica carries on alone: %s", cause)
                self._connected = False
            self._expire_peers()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _exchange(self) -> None:
        redis, channel = connect(self._url)
        async with redis, redis.pubsub() as subscription, asyncio.TaskGroup() as tasks:
            await subscription.subscribe(channel)
            if warning := await one_way_warning(redis):
                log.warning(warning)
            tasks.create_task(self._publish(redis, channel))
            while True:
                # Our own heartbeat comes back, so silence means a dead connection.
                if (message := await subscription.get_message(timeout=EXPIRY_SECONDS)) is None:
                    raise TimeoutError
                if message["type"] == "message":
                    self._receive(message["data"])

    async def _publish(self, redis: Redis, channel: str) -> None:
        sent, sent_at = None, 0.0
        while True:
            self._news.clear()
            backends = [member.backend for member in self._fleet.members.values()]
            loads = {b.name: (b.inflight, b.pending) for b in backends if b.inflight}
            if loads != sent or self._unsent or self._loop.time() - sent_at >= HEARTBEAT_SECONDS:
                update = Update(self._id, loads, list(self._unsent))
                self._unsent.clear()
                sent, sent_at = loads, self._loop.time()
                await redis.publish(channel, msgspec.msgpack.encode(update))
            await asyncio.sleep(MIN_GAP + GAP_PER_BACKEND * len(backends))
            # A first token changes the load with no news of it.
            waiting = any(pending for _, pending in loads.values())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if waiting else HEARTBEAT_SECONDS):
                    await self._news.wait()

    def _receive(self, data: bytes) -> None:
        if not self._connected:
            self._connected = True
            log.info("Sharing load and placements through Redis")
        self._expire_peers()
        try:
            update = msgspec.msgpack.decode(data, type=Update)
        except ValueError:
            return
        if update.replica == self._id:
            return
        _, before = self._peers.get(update.replica, (0.0, {}))
        self._peers[update.replica] = (self._loop.time(), update.loads)
        self._apply(before | update.loads)
        for placement in update.placements:
            member = self._fleet.by_name.get(placement.backend)
            ends = placement.block_ends
            if member and len(placement.blocks) == len(ends) and ends == sorted(ends):
                prompt = Prompt(None, placement.tokens, placement.blocks, ends)
                self._fleet.scheduler.note_peer_placement(prompt, member.backend)

    def _expire_peers(self) -> None:
        for replica, (heard_at, loads) in list(self._peers.items()):
            if self._loop.time() - heard_at > EXPIRY_SECONDS:
                del self._peers[replica]
                self._apply(loads)

    def _apply(self, changed: Loads) -> None:
        self._fleet.scheduler.peers = len(self._peers)
        for name in changed:
            if member := self._fleet.by_name.get(name):
                requests = tokens = 0
                for _, loads in self._peers.values():
                    if load := loads.get(name):
                        requests, tokens = requests + load[0], tokens + load[1]
                self._fleet.scheduler.set_peer_load(member.backend, requests, tokens)
