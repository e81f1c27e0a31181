"""`lbproxy simulate --trace` says where a recorded trace's prefill goes."""

import json

import pytest

from lbproxy.cli import main
from lbproxy.observe.trace import TraceLog
from lbproxy.vllm.prompt_hash import describe
from tests.misses.fleet import Habits, agents


@pytest.fixture
def trace(tmp_path):
    log, crowd = TraceLog(path := tmp_path / "trace.jsonl"), agents(1, 3, Habits(clock=True))
    for second in range(30):
        log.write(describe(crowd[second % 3].request(), 256), 1.8e9 + second, 5)
    log.close()
    return path


def rewrite(path, change):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows:
        change(row)
    path.write_text("\n".join(map(json.dumps, rows)))


def simulate(path, *flags):
    return main(["simulate", "--trace", str(path), "--strategy", "adaptive", *flags])


def test_a_clock_is_named_and_the_causes_sum_to_the_misses(trace, capsys):
    assert simulate(trace) == 0
    assert "repeated because the system text changes on every turn" in capsys.readouterr().out
    simulate(trace, "--json")
    (row,) = json.loads(capsys.readouterr().out)
    tokens = sum(json.loads(line)["prompt_tokens"] for line in trace.read_text().splitlines())
    assert sum(row["uncached_tokens"].values()) == round(tokens * (1 - row["hit_rate"]))


def test_a_log_without_outlines_plays_and_says_what_it_cannot_tell(trace, capsys):
    rewrite(trace, lambda row: row.pop("outline"))
    assert simulate(trace) == 0
    assert "adaptive: 100% new\nThis trace has no outlines" in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [
        {"turns": [["0" * 16, 999]]},
        {"message_ends": [9, 3]},
        {"head": ["x", "y", "z"]},
        {"system": {"end": 10**9}},
        {"system": {"end": 9, "step": 1e-320}},
    ],
)
def test_a_damaged_outline_is_named_by_its_line(trace, capsys, damage):
    rewrite(trace, lambda row: row["outline"].update(damage))
    assert simulate(trace) == 2
    error = capsys.readouterr().err
    assert "line 1" in error and "outline" in error
