import gzip
import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lbproxy.observe.trace import TraceLog, tenant_label
from lbproxy.tools.simulate.traces import TraceError, read_traces
from tests.scheduler.harness import chat, text

VERSION_1 = Path(__file__).with_name("trace-log-v1.jsonl")


def mooncake(timestamp=0, input_length=1000, hash_ids=(1, 2), **changes):
    row = {"timestamp": timestamp, "input_length": input_length, "output_length": 5}
    return json.dumps(row | {"hash_ids": hash_ids} | changes)


def read(path, lines=None, more=(), **options):
    if lines is not None:
        path.write_text("\n".join(lines))
    warnings = []
    conversations = read_traces([path, *more], warnings.append, **options).conversations
    return [(start, *next(iter(requests))[:2]) for start, requests in conversations], warnings


def write(path, *rows):
    log = TraceLog(path)
    for row in rows:
        log.write(*row)
    log.close()


def test_the_log_holds_no_text_and_is_read_back_in_order_of_arrival(tmp_path):
    path = tmp_path / "trace.jsonl"
    late = chat("secret " * 400, system="secret", tenant="secret", affinity=2**64 - 1, priority=-3)
    early = chat(stream=False)
    write(path, (late, 200.5, 7))
    write(path, (early, 100.25, 0))
    assert "secret" not in path.read_text()
    for prompt in (late, early):
        prompt.tenant = tenant_label(prompt.tenant)
    assert read(path) == ([(100.25, early, 0), (200.5, late, 7)], [])


def test_a_version_1_log_stays_readable():
    (first, second, third), warnings = read(VERSION_1)
    assert (first[0], first[1].tokens, first[1].block_ends, first[2]) == (
        1.8e9,
        300,
        [256, 300],
        20,
    )
    assert second[1].blocks[:2] == first[1].blocks
    assert (third[1].stream, third[1].priority, third[1].affinity, warnings) == (False, -1, 255, [])


@pytest.mark.parametrize("kept", [1, 10, 100])
def test_a_row_cut_by_a_crash_costs_only_itself_even_after_a_restart(tmp_path, kept):
    path = tmp_path / "trace.jsonl"
    write(path, (chat("one"), 1, 1))
    path.write_bytes(path.read_bytes() + path.read_bytes()[:kept])
    assert len(read(path)[0]) == 1
    write(path, (chat("three"), 3, 3))
    rows, warnings = read(path)
    assert [start for start, *_ in rows] == [1, 3]
    assert warnings == [f"{path}, line 2: skipped a row that was cut short"]


def test_a_full_disk_costs_rows_and_one_warning(tmp_path):
    path = tmp_path / "trace.jsonl"
    program = f"""
import pathlib, resource
from lbproxy import Prompt
from lbproxy.observe.trace import TraceLog
resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
log = TraceLog(pathlib.Path({str(path)!r}))
for second in range(50):
    log.write(Prompt(), second, 1)
log.close()
"""
    result = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("missing from the trace log")) == (0, 1)
    assert 2 < len(read(path)[0]) < 10


def test_mooncake_ids_stand_for_512_tokens_and_count_only_as_a_prefix(tmp_path):
    lines = [mooncake(1500, hash_ids=[1, 3]), "", mooncake(), mooncake(2000, hash_ids=[9, 2])]
    (first, second, third), _ = read(tmp_path / "t", lines)
    assert (second[0], second[1].block_ends, second[2]) == (1.5, [512, 1000], 5)
    assert set(first[1].blocks) & set(second[1].blocks) == {first[1].blocks[0]}
    assert not set(first[1].blocks) & set(third[1].blocks)


def test_more_ids_than_blocks_of_512_mean_smaller_blocks(tmp_path):
    ((_, prompt, _),), _ = read(tmp_path / "t", [mooncake(input_length=64, hash_ids=[1, 2, 3, 4])])
    assert prompt.block_ends == [16, 32, 48, 64]


@pytest.mark.parametrize("layout", ["# From Monday\n{},\n{},", "[{}, {}]", "[\n{},\n{}\n]"])
def test_comments_commas_and_an_array_read_the_same(tmp_path, layout):
    rows = [mooncake(1), mooncake(2)]
    assert read(tmp_path / "t", [layout.format(*rows)]) == read(tmp_path / "t", rows)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "t"
    path.write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert read(path) == read(VERSION_1)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("hello", "one JSON object on each line"),
        (mooncake()[:30], "one JSON object on each line"),
        ("[1]", "object"),
        ('{"timestamp": 1}', "input_length"),
        (mooncake(input_length=-5), "input_length"),
        (mooncake(hash_ids="1 2"), "hash_ids"),
        (VERSION_1.read_text().splitlines()[1].replace("000.0", "000000"), "milliseconds"),
        ('{"lbproxy_trace":2}', "needs a newer lbproxy"),
        (VERSION_1.read_text().splitlines()[1].replace("[256,300]", "[256]"), "block_ends"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, complaint):
    with pytest.raises(TraceError, match=f"line 3: .*{complaint}"):
        read(tmp_path / "t", [mooncake(), "", line, mooncake()])


def test_a_long_prompt_survives_the_log(tmp_path):
    prompt = chat(text("long", 100_000))
    write(tmp_path / "t", (prompt, 1, 1))
    assert read(tmp_path / "t")[0][0][1].blocks == prompt.blocks


def starts(*args, **options):
    return [start for start, *_ in read(*args, **options)[0]]


def test_times_in_seconds_are_read_right_or_refused(tmp_path):
    path = tmp_path / "t"
    assert starts(path, [mooncake(1.8e9), mooncake(1.8e9 + 2)]) == [1.8e9, 1.8e9 + 2]
    for step in (1, 2.5):
        with pytest.raises(TraceError, match="--time-unit s"):
            read(path, [mooncake(n * step) for n in range(20)])
        assert (starts(path, time_unit="s")[1], starts(path, time_unit="ms")[1]) == (
            step,
            step / 1000,
        )
    assert starts(path, [mooncake(n * 20) for n in range(20)])[1] == 0.02


def test_several_files_a_folder_and_gzip_play_as_one(tmp_path):
    one, two = tmp_path / "a.jsonl", tmp_path / "b.jsonl.gz"
    two.write_bytes(gzip.compress(mooncake(1000).encode()))
    (tmp_path / "notes.txt").write_text("From Monday")
    assert starts(one, [mooncake(0), mooncake(2000)], [two]) == starts(tmp_path) == [0, 1, 2]
    with pytest.raises(TraceError, match="formats do not mix"):
        read(one, more=[VERSION_1])
    two.write_bytes(two.read_bytes()[:-9])
    with pytest.raises(TraceError, match="damaged gzip"):
        read(two)


@pytest.mark.parametrize(
    "line",
    [
        '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {}}',
        '[{"id": "1", "conversations": [{"from": "human", "value": "Hello"}]}]',
        "time,prompt,answer",
        "",
    ],
)
def test_another_format_is_refused_with_the_names_of_those_that_play(tmp_path, line):
    with pytest.raises(TraceError, match=r"trace log, Mooncake's, WEKA's .* and Azure's"):
        read(tmp_path / "t", [line])


@pytest.mark.parametrize(("delimiter", "zone"), [(",", "00"), (";", "+00:00"), ("\t", "Z")])
def test_azures_csv_gives_times_and_lengths_and_shares_nothing(tmp_path, delimiter, zone):
    lines = [
        "Monday",
        "TIMESTAMP,ContextTokens,GeneratedTokens",
        "2024-05-10 00:00:00.25000Z,700,9",
    ]
    lines += ["", "2024-05-10 00:00:02.75000Z,700,0"]
    lines = [line.replace(",", delimiter).replace("Z", zone) for line in lines]
    (first, second), _ = read(tmp_path / "t", lines)
    assert (second[0] - first[0], first[1].tokens, first[2]) == (2.5, 700, 9)
    assert not set(first[1].blocks) & set(second[1].blocks)
    with pytest.raises(TraceError, match="line 6: '5/10/24 0:01' is not a time"):
        read(tmp_path / "t", [*lines, f"5/10/24 0:01{delimiter}1{delimiter}1"])


def weka_request(t, ids, **more):
    return {"t": t, "type": "s", "in": 64 * len(ids) + 9, "out": 7, "hash_ids": ids} | more


WEKA = {
    "block_size": 64,
    "tool_tokens": 200,
    "system_tokens": 56,
    "requests": [
        weka_request(0, [*range(16)], api_time=4, input_types=["text"], stop="tool_use"),
        weka_request(9, [*range(24)], type="n", input_types=["tool_result"], stop="end_turn"),
        {"t": 10, "type": "subagent", "requests": [weka_request(0, [90, 91], think_time=1)]},
        weka_request(30, [*range(20), 50], think_time=3),
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_weka_session_keeps_its_sizes_pauses_and_prefixes(tmp_path, indent):
    (tmp_path / "t").write_text(json.dumps(WEKA, indent=indent))
    [session] = read_traces([tmp_path / "t"], print).sessions
    first, second, helper, last = session.turns("name", 60)
    assert [turn.prompt.tokens for turn in (first, second, helper, last)] == [1033, 1545, 137, 1353]
    assert [turn.pause for turn in (first, second, helper)] == [5, 1, 3]
    assert (first.prompt.stream, second.prompt.stream) == (True, False)
    assert [(t.is_typed, t.calls_tool) for t in (first, second)] == [(True, True), (False, False)]
    assert second.prompt.blocks[:5] == first.prompt.blocks == last.prompt.blocks[:5]
    assert last.prompt.blocks[5] not in second.prompt.blocks
    assert helper.prompt.blocks[0] not in first.prompt.blocks


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (json.dumps(WEKA, indent=2)[:-40], "truncated"),
        (json.dumps(WEKA).replace('"think_time": 3', '"think_time": "inf"'), "think_time"),
    ],
    ids=["cut short", "an endless pause"],
)
def test_a_bad_weka_session_is_refused_with_its_fault(tmp_path, content, complaint):
    with pytest.raises(TraceError, match=complaint):
        read(tmp_path / "t", [content])
