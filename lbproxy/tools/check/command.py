"""Validate the settings, probe each backend and give advice."""

import argparse
import contextlib

import uvloop

from lbproxy.flags import add_setting_flags, start_with_settings
from lbproxy.fleet.sources.addresses import PREFILL
from lbproxy.settings import Settings
from lbproxy.tenants.access import bearer_line
from lbproxy.tools.check.advice import advice, printable
from lbproxy.tools.check.findings import Finding, examine_fleet
from lbproxy.tools.check.transfers import Proof, prove_transfers
from lbproxy.upstream.pool import Pool
from lbproxy.vllm.pages import EngineStats

add_arguments = add_setting_flags


def run(args: argparse.Namespace) -> int:
    settings = start_with_settings(args)
    findings, faults = uvloop.run(examine_fleet(settings))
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
    for text in (*faults, *advice(findings, settings)):
        print(f"- {text}")
    return 0 if usable and all(proof.worked for proof in proofs) else 1


async def _prove_transfers(findings: list[Finding], settings: Settings) -> list[Proof]:
    models = {f.target: f.cards or f.target.options.models for f in findings if f.usable}
    prefillers = [f.target for f in findings if f.target.options.role == PREFILL]
    if prefillers and models.keys().isdisjoint(prefillers):
        return [Proof(False, f"{prefillers[0]}: no prefill backend is usable.")]
    with contextlib.closing(Pool(settings.connect_timeout, settings.backend_ca_file)) as pool:
        return await prove_transfers(models, pool, bearer_line(settings.backend_api_key))


def _row(finding: Finding) -> tuple[str, str, str, str, str, str]:
    stats = finding.stats or EngineStats()
    return (
        str(finding.target),
        finding.state,
        f"{finding.target.options.weight:g}",
        {True: "on", False: "off", None: "?"}[stats.prefix_caching],
        f"{tokens:,}" if (tokens := finding.target.options.cache_tokens or stats.capacity) else "?",
        printable(finding.cards or finding.target.options.models) or "?",
    )
