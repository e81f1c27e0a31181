"""Validate the settings, probe each backend and give advice."""

import argparse
import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import uvloop

from lbproxy.flags import add_setting_flags, start_with_settings
from lbproxy.fleet.sources.addresses import PREFILL, Target, roles_first
from lbproxy.fleet.sources.discovery import listings
from lbproxy.proxy.routes import Routes
from lbproxy.settings import Settings
from lbproxy.tenants.access import bearer_line
from lbproxy.tools.check.transfers import Proof, prove_transfers
from lbproxy.upstream.pool import Pool
from lbproxy.vllm.pages import Cards, EngineStats, parse_metrics, parse_models, ranks_warning

TIMEOUT = 5.0
_AT_ONCE = 32

add_arguments = add_setting_flags


@dataclass
class Finding:
    target: Target
    state: str = "up"
    fault: str = ""
    models_status: int = 0
    cards: Cards | None = None
    stats: EngineStats | None = None
    is_pooling: bool = False

    @property
    def usable(self) -> bool:
        return self.state == "up"


def run(args: argparse.Namespace) -> int:
    settings = start_with_settings(args)
    findings, advice = uvloop.run(_survey(settings))
    rows = [("BACKEND", "STATE", "WEIGHT", "PREFIX CACHE", "KV TOKENS", "MODELS")]
    rows += map(_row, findings)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    usable = sum(finding.usable for finding in findings)
    print(f"\n{usable} of {len(findings)} backends are usable.")
    proofs = uvloop.run(_prove_transfers(findings, settings))
    for proof in proofs:
        print(f"Split from {proof.text}")
    for finding in findings:
        advice += (f"{finding.target}: {text}" for text in _backend_advice(finding, settings))
    for text in (
        *advice,
        *_fleet_advice(findings),
        *_name_advice(findings, settings),
        *_settings_advice(settings),
    ):
        print(f"- {text}")
    return 0 if usable and all(proof.holds for proof in proofs) else 1


async def _survey(settings: Settings) -> tuple[list[Finding], list[str]]:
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
    if settings.redis_url and (fault := await _try_redis(settings.redis_url)):
        faults.append(fault)
    pool = Pool(settings.connect_timeout, settings.backend_ca_file)
    limit = asyncio.Semaphore(_AT_ONCE)

    async def examine(target: Target) -> Finding:
        async with limit:
            return await _examine(target, pool, bearer_line(settings.backend_api_key))

    findings = await asyncio.gather(*map(examine, targets.values()))
    pool.close()
    return findings, faults


async def _prove_transfers(findings: list[Finding], settings: Settings) -> list[Proof]:
    models = {f.target: f.cards or f.target.options.models for f in findings if f.usable}
    prefillers = [f.target for f in findings if f.target.options.role == PREFILL]
    if prefillers and models.keys().isdisjoint(prefillers):
        return [Proof(False, f"{prefillers[0]}: no prefill backend is usable.")]
    with contextlib.closing(Pool(settings.connect_timeout, settings.backend_ca_file)) as pool:
        return await prove_transfers(models, pool, bearer_line(settings.backend_api_key))


async def _try_redis(url: str) -> str | None:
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


def _row(finding: Finding) -> tuple[str, str, str, str, str, str]:
    stats = finding.stats or EngineStats()
    return (
        str(finding.target),
        finding.state,
        f"{finding.target.options.weight:g}",
        {True: "on", False: "off", None: "?"}[stats.prefix_caching],
        f"{tokens:,}" if (tokens := finding.target.options.cache_tokens or stats.capacity) else "?",
        _printable(finding.cards or finding.target.options.models) or "?",
    )


def _printable(names: Cards | tuple[str, ...]) -> str:
    return ", ".join(name if name.isprintable() else repr(name) for name in names)


def _backend_advice(finding: Finding, settings: Settings) -> Iterator[str]:
    if finding.state == "down":
        yield finding.fault
        return
    if finding.state == "key refused":
        yield "it refuses the key in LBPROXY_BACKEND_API_KEY."
    elif finding.models_status in (401, 403) and settings.api_keys:
        yield "it wants a key, and callers' keys stay in the proxy. Set LBPROXY_BACKEND_API_KEY."
    elif finding.models_status in (401, 403):
        yield "it wants a key. Callers' keys pass; LBPROXY_BACKEND_API_KEY adds routing by model."
    elif finding.cards is None:
        yield "its models cannot be read, so it serves only models that no backend lists."
    if finding.stats is None or finding.stats == EngineStats():
        yield "it gives no vLLM metrics, so its cache size is a guess and some stalls go unseen."
    elif finding.stats.prefix_caching is False and not finding.is_pooling:
        yield "prefix caching is off, so placement gains nothing. Use --enable-prefix-caching."
    if finding.stats and (warning := ranks_warning(finding.target.options.ranks, finding.stats)):
        yield warning
    if finding.state == "asleep":
        yield "its engine is asleep, and gets no requests until it wakes."


def _fleet_advice(findings: list[Finding]) -> Iterator[str]:
    roles = {finding.target.options.role for finding in findings}
    if not any(roles) and any(f.stats and f.stats.pulled_bytes is not None for f in findings):
        yield "Without ?role=, a caller's kv_transfer_params reach NixlConnector and can kill it."
    lists = [finding.cards for finding in findings if finding.cards is not None]
    for model, count in Counter(model for cards in lists for model in cards).items():
        name = _printable((model,))
        if count < len(lists):
            yield f"Models differ: only {count} of {len(lists)} backends serve {name}."
        lengths = {str(cards[model].get("max_model_len")) for cards in lists if model in cards}
        if len(lengths) > 1:
            yield f"max_model_len of {name} differs, so a long prompt fails on some backends only."


def _name_advice(findings: list[Finding], settings: Settings) -> Iterator[str]:
    served = {name for f in findings for name in (*(f.cards or ()), *f.target.options.models)}
    aliases = settings.models_file or {}
    if not served:
        return
    for alias, shares in aliases.items():
        for model in (model for model, share in shares.items() if share and model not in served):
            yield f"The alias {alias!r} leads to {model!r}, which no backend serves."
    for name, tenant in (settings.tenants_file or {}).items():
        for model in sorted(set(tenant.models or ()) - served - aliases.keys()):
            yield f"The tenant {name!r} may use {model!r}, which is no model and no alias."


def _settings_advice(s: Settings) -> Iterator[str]:
    if warning := Routes(s.extra_routes).warning():
        yield warning
    holds = s.policy().limits_backends
    if (holds or s.no_backend_wait) and not s.max_queue:
        yield "LBPROXY_MAX_QUEUE is 0, so a request that has to wait gets 429 instead."
    if not holds and "queue_order" in s.model_fields_set:
        yield "LBPROXY_QUEUE_ORDER does nothing without a cap such as LBPROXY_MAX_BACKEND_INFLIGHT."
    if 0 < s.max_backend_inflight < s.min_load_threshold:
        yield "LBPROXY_MIN_LOAD_THRESHOLD is above LBPROXY_MAX_BACKEND_INFLIGHT, which wins."
    if 0 < s.prefill_budget < 256:
        yield "LBPROXY_PREFILL_BUDGET counts tokens; one this low lets prompts in one at a time."
    if 0 < s.request_timeout < s.no_backend_wait:
        yield "LBPROXY_REQUEST_TIMEOUT ends a request before LBPROXY_NO_BACKEND_WAIT does."
    if 0 < s.request_timeout < s.policy().max_cache_wait:
        yield "LBPROXY_REQUEST_TIMEOUT can end a request that is within LBPROXY_MAX_CACHE_WAIT."
    if 0 < s.request_timeout <= s.stall_timeout:
        yield "LBPROXY_REQUEST_TIMEOUT ends requests before LBPROXY_STALL_TIMEOUT can move them."
    if s.api_keys:
        for name in sorted((s.tenants_file or {}).keys() - {*s.api_keys.values(), "default"}):
            yield f"The tenants file has {name!r}, but no key in LBPROXY_API_KEYS is that tenant's."
    if s.host not in ("127.0.0.1", "::1", "localhost") and not s.api_keys:
        yield f"The proxy listens on {s.host} and LBPROXY_API_KEYS is not set."
