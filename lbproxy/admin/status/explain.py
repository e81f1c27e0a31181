"""What `/admin/explain` answers: all that a request would meet, without sending it."""

from typing import Any

from lbproxy.admin.status import waiting
from lbproxy.admin.status.body_check import fault_of
from lbproxy.disagg.splitter import Splitter
from lbproxy.errors import ProxyError
from lbproxy.fleet.fleet import Fleet
from lbproxy.scheduler.placement.candidates import Candidates, Choice
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.scheduler import Scheduler


def explain(
    fleet: Fleet, prompt: Prompt, fields: dict[str, Any] | None, strategy: str
) -> dict[str, Any]:
    explanation: dict[str, Any] = {
        "strategy": strategy,
        "model": prompt.model,
        "prompt_tokens": prompt.tokens,
        "choice": None,
        "reason": "no backend can take it now",
        "candidates": [],
        "wait": None,
        "refusal": None,
    }
    scheduler = fleet.splitter.scheduler_for(prompt.model)
    try:
        _check_model(fleet, prompt.model)
        is_uneven = prompt.model in fleet.catalog.uneven
        preview = scheduler.preview(
            prompt, fleet.catalog.too_short_for(prompt) if is_uneven else ()
        )
        if preview:
            candidates, choice = preview
            explanation["choice"], explanation["reason"] = choice.backend.name, choice.reason
            explanation["candidates"] = _ranked(candidates, choice)
            if fleet.has_roles:
                explanation["may_split"] = _may_split(fleet.splitter, prompt, candidates, choice)
        explanation["wait"] = _wait(scheduler, prompt, preview)
        if fields is not None and (
            fault := fault_of(fields, prompt, _context(fleet, prompt.model))
        ):
            raise ProxyError(400, "backend_refused", fault)
    except ProxyError as no:
        explanation["refusal"] = {"status": no.status, "code": no.code, "message": no.message}
    return explanation


def _check_model(fleet: Fleet, model: str | None) -> None:
    if model is None:
        fleet.catalog.require_single_base()
    else:
        fleet.catalog.require_known(model)


def _context(fleet: Fleet, model: str | None) -> int | None:
    """The longest that any backend gives the model. An adapter has its base model's."""
    lengths = []
    for cards in (member.cards or {} for member in fleet.members.values()):
        card = cards.get(model, {}) if model else next(iter(cards.values()), {})
        lengths.append(cards.get(str(card.get("parent")), card).get("max_model_len"))
    return max((length for length in lengths if isinstance(length, int)), default=None)


def _may_split(splitter: Splitter, prompt: Prompt, candidates: Candidates, choice: Choice) -> bool:
    if (
        choice.backend.is_prefiller
        or not splitter.prefillers.backend_set.group(prompt.model).members
    ):
        return False
    lacks = prompt.tokens - candidates.cached_tokens(choice.backend)
    return lacks > splitter.decoders.policy.split_threshold


def _wait(
    scheduler: Scheduler, prompt: Prompt, preview: tuple[Candidates, Choice] | None
) -> dict[str, Any] | None:
    """Raises the `ProxyError` of a request that could neither go nor wait."""
    policy, model = scheduler.policy, prompt.model
    if why := scheduler.why_wait(prompt):
        others = len(scheduler.admission.demand([model])[model].waiting)
        return {"why": why, "waiting": others, "timeout": policy.max_cache_wait}
    if not scheduler.would_queue(prompt, preview[0] if preview else None):
        if preview and (others := scheduler.backpressure.waiting_for(preview[1].backend)):
            return {"why": waiting.BACKEND_HAS_QUEUE, "waiting": others, "timeout": None}
        return None
    timeout: float | None = policy.queue_timeout
    if not scheduler.placer.eligible(model, (), None).members:
        timeout = None if waiting.is_paused(scheduler, model) else policy.no_backend_wait
    return {
        "why": waiting.why_queued(scheduler, model),
        "waiting": sum(depth for each, _, depth in scheduler.queue.depths() if each == model),
        "timeout": timeout,
    }


def _ranked(candidates: Candidates, choice: Choice) -> list[dict[str, Any]]:
    scores = candidates.scores or {}
    ranked = sorted(
        candidates.backends,
        key=lambda b: (b is not choice.backend, scores.get(b, float("inf")), b.load),
    )
    return [
        {
            "backend": backend.name,
            "score": scores.get(backend),
            "load": backend.load,
            "pending_tokens": backend.backlog,
            "cached_tokens": candidates.cached_tokens(backend),
            "within_bound": candidates.within_bound(backend),
            "ring_first": backend is candidates.first,
        }
        for backend in ranked
    ]
