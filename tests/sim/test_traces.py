import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lbproxy.observe.trace import TraceLog, tenant_label
from lbproxy.sim.traces import TraceError, read_trace
from tests.routing.harness import chat, text

VERSION_1 = Path(__file__).with_name("trace-log-v1.jsonl")


def mooncake(timestamp=0, input_length=1000, hash_ids=(1, 2), **changes):
    row = {"timestamp": timestamp, "input_length": input_length, "output_length": 5}
    return json.dumps(row | {"hash_ids": hash_ids} | changes)


def read(path, lines=None):
    if lines is not None:
        path.write_text("\n".join(lines))
    warnings = []
    conversations = read_trace(path, warnings.append).conversations
    return [(start, *requests[0][:2]) for start, requests in conversations], warnings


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
