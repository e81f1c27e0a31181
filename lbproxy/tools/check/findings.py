"""For `lbproxy check`: reads the sources once, and probes each backend and Redis."""

import asyncio
import contextlib
from dataclasses import dataclass

import msgspec

from lbproxy.fleet.sources.addresses import Target, roles_first
from lbproxy.fleet.sources.discovery import listings
from lbproxy.settings import Settings
from lbproxy.tenants.access import bearer_line
from lbproxy.upstream.pool import Pool
from lbproxy.vllm.pages import Cards, EngineStats, parse_metrics, parse_models

TIMEOUT = 5.0
_AT_ONCE = 32
# vLLM looks for a tool parser before it checks `max_tokens`, so this is refused either way, and
# costs the engine nothing. The refusal tells which.
_TOOL_PROBE = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "probe"}}],
    "tool_choice": "auto",
    "max_tokens": 2**31 - 1,
}


@dataclass
class Finding:
    """What one server's answers have shown."""

    target: Target
    state: str = "up"
    fault: str = ""
    models_status: int = 0
    cards: Cards | None = None
    stats: EngineStats | None = None
    is_pooling: bool = False
    """It serves embeddings or scores, and generates no text."""
    lacks_tool_parser: bool = False

    @property
    def usable(self) -> bool:
        return self.state == "up"


async def examine_fleet(settings: Settings) -> tuple[list[Finding], list[str]]:
    """Return the findings, and a line for each source, or Redis, that has a fault."""
    every: list[Target] = []
    faults = []
    for source in settings.backends:
        try:
            async with asyncio.timeout(TIMEOUT), contextlib.aclosing(listings(source, 1)) as lists:
                if not (listed := await anext(lists)):
                    faults.append(f"{source}: lists no backend. Check its names and its port.")
                every += listed
        except Exception as error:
            faults.append(f"{source}: cannot be read: {str(error) or 'no answer'}")
    targets: dict[str, Target] = {}
    for target in roles_first(every):
        targets.setdefault(target.endpoint.url, target)
    if settings.redis_url and (fault := await try_redis(settings.redis_url)):
        faults.append(fault)
    pool = Pool(settings.connect_timeout, settings.backend_ca_file)
    limit = asyncio.Semaphore(_AT_ONCE)

    async def examine(target: Target) -> Finding:
        async with limit:
            return await _examine(target, pool, bearer_line(settings.backend_api_key))

    findings = await asyncio.gather(*map(examine, targets.values()))
    pool.close()
    return findings, faults


async def try_redis(url: str) -> str | None:
    """Return its fault, if it has one."""
    from lbproxy.replicas import connect, one_way_warning  # The redis package is optional.

    try:
        redis, channel = connect(url)
        async with asyncio.timeout(TIMEOUT), redis:
            await redis.publish(channel, b"")  # Replicas skip what they cannot read.
            return await one_way_warning(redis)
    except Exception as error:
        return f"Redis cannot be used: {str(error) or 'no answer'}"


async def _examine(target: Target, pool: Pool, key: bytes) -> Finding:
    finding = Finding(target)
    try:
        if (status := (await pool.fetch(target.endpoint, "/health", key, TIMEOUT)).status) >= 500:
            raise OSError(f"/health answers {status}")
    except OSError as error:
        finding.state, finding.fault = "down", str(error) or "/health does not answer"
        return finding
    with contextlib.suppress(OSError):
        page = await pool.fetch(target.endpoint, "/v1/models", key, TIMEOUT)
        finding.models_status, finding.cards = page.status, parse_models(page.body)
    with contextlib.suppress(OSError):
        if (page := await pool.fetch(target.endpoint, "/metrics", key, TIMEOUT)).status == 200:
            finding.stats = parse_metrics(page.body)
    if finding.stats and finding.stats.prefix_caching is False:
        with contextlib.suppress(OSError):
            finding.is_pooling = await _is_pooling(target, pool, key)
    if finding.cards and not finding.is_pooling:
        with contextlib.suppress(OSError):
            body = msgspec.json.encode(_TOOL_PROBE | {"model": next(iter(finding.cards))})
            page = await pool.fetch(target.endpoint, "/v1/chat/completions", key, TIMEOUT, body)
            finding.lacks_tool_parser = page.status == 400 and b"--tool-call-parser" in page.body
    if key and finding.models_status in (401, 403):
        finding.state = "key refused"
    elif finding.stats and finding.stats.asleep:
        finding.state = "asleep"
    return finding


async def _is_pooling(target: Target, pool: Pool, key: bytes) -> bool:
    """vLLM has only the routes that its model can serve, and answers a GET on those with 405."""

    async def has(route: str) -> bool:
        return (await pool.fetch(target.endpoint, route, key, TIMEOUT)).status != 404

    return not await has("/v1/completions") and (
        await has("/v1/embeddings") or await has("/pooling")
    )
