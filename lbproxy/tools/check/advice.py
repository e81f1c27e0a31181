"""For `lbproxy check`: turns the findings and the settings into advice."""

from collections import Counter
from collections.abc import Iterable, Iterator

from lbproxy.proxy.routes import Routes
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.settings import Settings
from lbproxy.settings.tenants import tables_without_keys
from lbproxy.tools.check.findings import Finding
from lbproxy.vllm.pages import EngineStats, ranks_warning


def advice(findings: list[Finding], settings: Settings) -> Iterator[str]:
    for finding in findings:
        yield from (f"{finding.target}: {text}" for text in _backend_advice(finding, settings))
    yield from _fleet_advice(findings, settings)
    yield from _name_advice(findings, settings)
    yield from _settings_advice(settings)


def printable(names: Iterable[str]) -> str:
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
    if finding.lacks_tool_parser:
        yield (
            "it has no tool parser, so it refuses coding agents' requests. "
            "Use --enable-auto-tool-choice and --tool-call-parser."
        )
    if finding.stats and (warning := ranks_warning(finding.target.options.ranks, finding.stats)):
        yield warning
    if finding.state == "asleep":
        yield "its engine is asleep, and gets no requests until it wakes."


def _fleet_advice(findings: list[Finding], settings: Settings) -> Iterator[str]:
    roles = {finding.target.options.role for finding in findings}
    has_connector = any(f.stats and f.stats.pulled_bytes is not None for f in findings)
    if has_connector and not (any(roles) or settings.api_keys):
        yield "Without ?role=, a caller's kv_transfer_params reach NixlConnector and can kill it."
    lists = [finding.cards for finding in findings if finding.cards is not None]
    for model, count in Counter(model for cards in lists for model in cards).items():
        name = printable((model,))
        if count < len(lists):
            yield f"Models differ: only {count} of {len(lists)} backends serve {name}."
        lengths = {str(cards[model].get("max_model_len")) for cards in lists if model in cards}
        if len(lengths) > 1:
            yield f"max_model_len of {name} differs, so a long prompt fails on some backends only."


def _name_advice(findings: list[Finding], settings: Settings) -> Iterator[str]:
    served = {name for f in findings for name in (*(f.cards or ()), *f.target.options.models)}
    aliases = settings.models_file or {}
    wildcards = tuple(alias.removesuffix("*") for alias in aliases if alias.endswith("*"))
    if not served:
        return
    for alias, shares in aliases.items():
        for model in (model for model, share in shares.items() if share and model not in served):
            yield f"The alias {alias!r} leads to {model!r}, which no backend serves."
    for name, tenant in (settings.tenants_file or {}).items():
        for model in sorted(set(tenant.models or ()) - served - aliases.keys()):
            if not model.startswith(wildcards):
                yield f"The tenant {name!r} may use {model!r}, which is no model and no alias."


def _settings_advice(s: Settings) -> Iterator[str]:
    if warning := Routes(s.extra_routes).warning():
        yield warning
    has_cap = s.policy().limits_backends
    if (has_cap or s.no_backend_wait) and not s.max_queue:
        yield "LBPROXY_MAX_QUEUE is 0, so a request that has to wait gets 429 instead."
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
        keyed = {tenant or DEFAULT_TENANT for tenant in s.api_keys.values()}
        yield from tables_without_keys(s.tenants_file or {}, keyed)
    if s.host not in ("127.0.0.1", "::1", "localhost") and not s.api_keys:
        yield f"The proxy listens on {s.host} and LBPROXY_API_KEYS is not set."
