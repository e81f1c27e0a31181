"""Which division of a fleet into prefill backends and decoders suits some traffic, if any."""

from operator import itemgetter

from lbproxy.tools.simulate.report import Row

MOST_TRIED = 6
# A split is more to run, so it must be clearly faster, or as fast and clearly smoother.
FASTER, AS_FAST, SMOOTHER = 0.9, 1.05, 0.5


def divisions(backends: int) -> list[int]:
    """Numbers of prefill backends that are worth a try: none, and up to three quarters."""
    most = min(backends - 1, round(0.75 * backends))
    return sorted({round(most * step / MOST_TRIED) for step in range(MOST_TRIED + 1)})


def recommend(rows: list[Row]) -> Row | None:
    """The run with the shortest mean request, of those that are unsplit or worth their split."""
    by_time, served = itemgetter("refused", "latency_mean"), [r for r in rows if r["requests"]]
    unsplit = min((r for r in served if not r["prefill_backends"]), key=by_time, default=None)
    if unsplit is None or not any(row["prefill_backends"] for row in rows):
        return None
    worthy = [row for row in served if row["prefill_backends"] and _beats(row, unsplit)]
    return min(worthy, key=by_time, default=unsplit)


def advice(best: Row, rows: list[Row]) -> str:
    if not (prefillers := best["prefill_backends"]):
        return "Best division: none. No split is clearly faster, or as fast and clearly smoother."
    unsplit = min((r for r in rows if not r["prefill_backends"]), key=itemgetter("latency_mean"))
    names = {"latency_mean": "mean request time", "itl_p99": "ITL p99", "ttft_p99": "TTFT p99"}
    ratios = ", ".join(
        f"{name} x{best[key] / (unsplit[key] or 1):.2f}" for key, name in names.items()
    )
    pools = f"{prefillers} prefill and {best['backends'] - prefillers} decode"
    return f"Best division: {pools}. Against none: {ratios}."


def _beats(split: Row, unsplit: Row) -> bool:
    time = split["latency_mean"] / unsplit["latency_mean"]
    is_smoother = split["itl_p99"] <= SMOOTHER * unsplit["itl_p99"]
    pays = time <= FASTER or (time <= AS_FAST and is_smoother)
    return bool(pays and split["refused"] <= unsplit["refused"])
