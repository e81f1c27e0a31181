import argparse
import json
import sys
from pathlib import Path

import pytest

from lbproxy.tools.simulate import command as simulate
from lbproxy.tools.simulate.scenarios import SCENARIOS
from tests.tools.simulate.test_traces import WEKA

TRACE = Path(__file__).with_name("trace-log-v1.jsonl")


@pytest.fixture
def command(capsys):
    def run(line, *more):
        parser = argparse.ArgumentParser()
        simulate.add_arguments(parser)
        try:
            status = simulate.run(parser.parse_args([*line.split(), *map(str, more)]))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def figures(command):
    def run(line, *more):
        status, output, progress = command(f"--json {line}", *more)
        assert (status, "100%" in progress) == (0, True)
        return {row["label"]: row for row in json.loads(output)}

    return run


@pytest.mark.parametrize("workload", SCENARIOS)
def test_every_workload_serves_the_requests_asked_for(figures, workload):
    (row,) = figures(
        f"--workload {workload} --requests 150 --backends 3 --strategy adaptive"
    ).values()
    assert (row["requests"], row["backends"], row["workload"]) == (150, 3, workload)
    assert 0 < row["ttft_p50"] <= row["ttft_p99"]
    assert 1 / 3 <= row["top_share"] <= 1


def test_a_seed_fixes_the_figures(figures):
    line = "--requests 200 --strategy weighted-random --replicas 2 --seed"
    assert figures(line, 1) == figures(line, 1) != figures(line, 2)


def test_the_ramp_shows_what_the_old_bound_did(figures):
    rows = figures("--workload ramp --backends 90 --load 0.3 --requests 1500")
    assert [*rows] == ["old-bound", "prefix-hash", "min-threshold", "next-neighbour", "adaptive"]
    assert rows["old-bound"]["top_share"] > 0.22 > 0.1 > rows["prefix-hash"]["top_share"]
    assert (rows["prefix-hash"]["peak_inflight"], rows["min-threshold"]["peak_inflight"]) == (1, 9)
    assert rows["adaptive"]["peak_inflight"] <= 3
    assert rows["adaptive"]["ttft_mean"] < 1.01 * rows["prefix-hash"]["ttft_mean"]


@pytest.mark.parametrize("replicas", [1, 3])
def test_adaptive_beats_the_others_on_agents(figures, replicas):
    rows = figures("--workload agents --requests 700 --replicas", replicas)
    assert min(rows, key=lambda label: rows[label]["ttft_mean"]) == "adaptive"
    assert rows["adaptive"]["hit_rate"] > rows["round-robin"]["hit_rate"] + 0.1


def test_strategies_and_settings_are_run_side_by_side(figures):
    line = "--requests 50 --strategy PrefixHash,adaptive --strategy adaptive --load-slack 0 4"
    assert [*figures(line)] == [
        f"{strategy} load-slack={slack}"
        for strategy in ("prefix-hash", "adaptive")
        for slack in (0, 4)
    ]


def test_a_budget_lets_urgent_requests_through_an_overload(figures):
    rows = figures("--workload priorities --backends 2 --requests 600 --prefill-budget off 4096")
    without, within = (row["tenants"]["interactive"]["ttft_p99"] for row in rows.values())
    assert within < 0.4 < 1.5 < without


def test_a_cold_start_is_refused_or_sat_out(command, figures):
    line = "--workload unshared --requests 20 --cold-start 30 --no-backend-wait 0 1m"
    refused, waited = figures(line).values()
    assert (refused["refused"], waited["refused"]) == (20, 0)
    assert waited["ttft_p50"] > 29
    assert "refused" in command(line)[1]


def test_a_trace_gives_a_table_and_a_chart(command, tmp_path):
    status, output, _ = command("--strategy adaptive --trace", TRACE, "--chart", tmp_path / "c.svg")
    assert (status, "3 requests over 3.0 s, 1 a second, on 8" in output) == (0, True)
    assert output.splitlines()[3].split()[:2] == ["adaptive", "30.0%"]
    assert "<svg" in (tmp_path / "c.svg").read_text()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--strategy best", "--strategy: expected one of adaptive"),
        ("--mean-load-factor 0.5", "--mean-load-factor: expected a number of at least 1"),
        ("--workload nothing", "chat"),
        ("--backends 0", "above 0"),
        ("--load nan", "above 0"),
        ("--trace missing.jsonl", "cannot read missing.jsonl"),
        ("--agents many", "--agents: expected auto"),
        ("--workload chat --agents 5", "need --workload swarm"),
        ("--workload swarm --load 2", "use --agents"),
        ("--chart chart.docx", "should end in .png"),
        ("--chart missing/chart.png", "no folder"),
    ],
)
def test_bad_input_exits_2_with_its_cause(command, line, complaint):
    status, output, errors = command(line)
    assert (status, output) == (2, "")
    assert complaint in errors


def test_a_chart_without_its_extra_says_what_to_install(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    status, _, errors = command("--chart chart.png")
    assert (status, "`chart` extra" in errors) == (2, True)


def test_long_prompts_beside_chats_suit_a_split_and_chats_alone_do_not(command, figures):
    rows = figures(
        "--workload mixed --backends 4 --requests 900 --load 1.2 --prefill-backends auto"
    )
    assert [row["prefill_backends"] for row in rows.values()] == [0, 1, 2, 3]
    unsplit, (best,) = rows["adaptive prefill=0"], [r for r in rows.values() if "recommended" in r]
    assert best["itl_p99"] < unsplit["itl_p99"] / 2
    assert 0 == unsplit["split_share"] < best["split_share"] < 0.3
    assert abs(best["hit_rate"] - unsplit["hit_rate"]) < 0.1
    assert (
        "Best division: none." in command("--backends 3 --requests 300 --prefill-backends auto")[1]
    )
    assert "--prefill-backends: expected auto" in command("--backends 3 --prefill-backends 3")[2]


def test_a_transfer_takes_the_time_of_its_bytes(figures):
    line = "--workload mixed --backends 2 --requests 200 --load 0.05 --prefill-backends 1"
    fast, slow = (
        figures(line, "--link-gigabits", speed)["adaptive prefill=1"]["tenants"]["long"][
            "ttft_mean"
        ]
        for speed in (200, 20)
    )
    assert slow - fast == pytest.approx(20_000 * 128 * 1024 * 8 * (1 / 20e9 - 1 / 200e9), rel=0.2)


def test_weka_traces_play_once_each(figures, tmp_path):
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(WEKA)}\n" * 3)
    line = "--strategy adaptive --trace"
    assert figures(line, tmp_path)["adaptive"]["requests"] == 12
    assert figures(line, tmp_path, "--requests", 5)["adaptive"]["requests"] == 5


def test_a_sweep_says_how_many_agents_a_fleet_carries(command, tmp_path):
    status, output, _ = command("--agents 6,40 --backends 1 --chart", tmp_path / "c.svg")
    assert (status, output.count("carries 6 agents, but not 40,")) == (0, 2)
    off, on = (int(line.split()[5].replace(",", "")) for line in output.splitlines()[5:7])
    assert on > 2 * off
    typed_off, typed_on = (float(line.split()[-2]) for line in output.splitlines()[5:7])
    assert ("typed p90" in output, typed_on < typed_off / 2) == (True, True)
    assert "Output tokens a second" in (tmp_path / "c.svg").read_text()
