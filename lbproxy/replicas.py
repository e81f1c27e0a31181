"""Tells other replicas our load and our `Journal` through Redis, and takes in theirs.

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

from lbproxy.admin.fleet_controller import FleetController
from lbproxy.fleet.commands import FleetCommand
from lbproxy.fleet.fleet import Fleet
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.journal import Journal, News
from lbproxy.scheduler.load import Count, Load, total
from lbproxy.scheduler.peer import Peer
from lbproxy.tenants.limits import Limits

log = logging.getLogger(__name__)

CHANNEL = "lbproxy:3"  # Change it with `Update`, so that two versions ignore each other.
MIN_GAP = 0.005  # Between updates; longer for a large fleet, whose updates cost more.
GAP_PER_BACKEND = 0.000_05
POLL_SECONDS = 0.02  # Between updates while a request waits for its first token.
HEARTBEAT_SECONDS = 0.5
EXPIRY_SECONDS = 2.0  # Four missed heartbeats: the other replica, or the connection, is gone.
RECONNECT_SECONDS = 0.5
MAX_UNSENT_COMMANDS = 10_000

_Amount = Annotated[int, msgspec.Meta(gt=-(2**40), lt=2**40)]
Loads = dict[str, Load]
"""By backend name."""


class Update(msgspec.Struct):
    """One message from a replica to all others."""

    replica: str
    loads: Loads
    news: list[News]
    still_open: list[int] | None
    """Now and then, the numbers of all its requests, in case news of an end was lost."""
    charges: dict[str, tuple[_Amount, _Amount]]
    """Requests and tokens, by tenant, since its last update. Refunds are negative."""
    commands: list[FleetCommand]
    open_calls: dict[str, bool]
    """All of its `OpenCalls`, so that they end with it if it dies."""
    has_joined: bool
    """It has just connected, and may have missed commands."""
    open_requests: dict[str, Count] = {}
    """By tenant, for those with `max_open_requests`."""


class _Heard(msgspec.Struct):
    """What another replica has last told us, and when."""

    peer: Peer
    at: float = 0
    loads: Loads = {}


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
    """Warn if what we publish there would not reach the other replicas."""
    with contextlib.suppress(ResponseError):  # A managed Redis may forbid INFO.
        info = await redis.info()
        if info.get("role") == "slave" and not info.get("cluster_enabled"):
            return "Redis is a read replica, which passes nothing on to its primary. Name that."
    return None


class Replicas:
    """This replica's link to the others."""

    def __init__(self, url: str, fleet: Fleet, limits: Limits, control: FleetController) -> None:
        self._url, self._fleet, self._limits, self._control = url, fleet, limits, control
        self._id = uuid.uuid4().hex
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._peers: dict[str, _Heard] = {}
        self._journal = fleet.scheduler.placer.journal = Journal(self._news.set)
        fleet.splitter.prefillers.placer.journal = self._journal
        self._connected: bool | None = None
        self._unsent: deque[FleetCommand] = deque(maxlen=MAX_UNSENT_COMMANDS)
        control.calls.listeners.append(self._share)
        limits.on_open_change = self._news.set
        fleet.scheduler.peers = 0

    def _share(self, *commands: FleetCommand) -> None:
        self._unsent += commands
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
        sent, heartbeat_at = None, 0.0
        # What happened while we were alone is stale, but for the commands that are still in force.
        self._limits.unshared = {}
        self._unsent.clear()
        self._share(*self._control.commands.kept.values())
        while True:
            self._news.clear()
            backends = [member.backend for member in self._fleet.members.values()]
            loads = {b.name: b.own_load for b in backends if b.inflight}
            update = Update(
                self._id,
                loads,
                self._journal.take(),
                still_open=None,
                charges=self._limits.unshared,
                commands=list(self._unsent),
                open_calls=dict(self._control.calls.open),
                has_joined=sent is None,
                open_requests=self._limits.open_here(),
            )
            self._limits.unshared = {}
            self._unsent.clear()
            if self._loop.time() - heartbeat_at >= HEARTBEAT_SECONDS:
                update.still_open, heartbeat_at = self._journal.open_numbers(), self._loop.time()
            has_news = update.news or update.charges or update.commands
            state = loads, update.open_calls, update.open_requests
            if state != sent or has_news or update.still_open is not None:
                sent = state
                await redis.publish(channel, msgspec.msgpack.encode(update))
            await asyncio.sleep(MIN_GAP + GAP_PER_BACKEND * len(backends))
            # A first token changes the load without setting `_news`, so look for that.
            waiting = any(load.tokens for load in loads.values())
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
        if update.has_joined:
            self._share(*self._control.commands.kept.values())
        for command in update.commands:  # First: an abort must not hit the requests that waited.
            self._control.calls.hear(command)
        self._control.commands.set_open_calls(update.replica, update.open_calls)
        for tenant, (requests, tokens) in update.charges.items():
            self._limits.charge(tenant, requests, tokens, by_peer=True)
        self._limits.open_elsewhere[update.replica] = update.open_requests
        if (heard := self._peers.get(update.replica)) is None:
            heard = self._peers[update.replica] = _Heard(Peer(self._fleet.splitter, self._find))
        changed = heard.loads | update.loads
        heard.at, heard.loads = self._loop.time(), update.loads
        self._apply(changed)
        heard.peer.hear(update.news)
        if update.still_open is not None:
            heard.peer.keep_only(update.still_open)

    def _find(self, name: str) -> Backend | None:
        member = self._fleet.by_name.get(name)
        return member.backend if member else None

    def _expire_peers(self) -> None:
        for replica, heard in list(self._peers.items()):
            if self._loop.time() - heard.at > EXPIRY_SECONDS:
                del self._peers[replica], self._limits.open_elsewhere[replica]
                self._apply(heard.loads)
                heard.peer.keep_only(())
                self._control.commands.set_open_calls(replica, {})

    def _apply(self, changed: Loads) -> None:
        self._fleet.scheduler.peers = len(self._peers)
        for name in changed:
            if member := self._fleet.by_name.get(name):
                loads = (heard.loads[name] for heard in self._peers.values() if name in heard.loads)
                self._fleet.scheduler.set_peer_load(member.backend, total(loads))
