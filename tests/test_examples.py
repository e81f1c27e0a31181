import asyncio
import re
import sys
from pathlib import Path

from lbproxy.settings import Settings
from tests.support.lab import clean_environment

EXAMPLES = Path(__file__).parents[1] / "examples"


async def output_of(name, demo):
    assert f"http://127.0.0.1:{Settings().port}/v1" in (EXAMPLES / name).read_text()
    variables = clean_environment(OPENAI_BASE_URL=f"{demo.url}/v1")
    variables.pop("OPENAI_API_KEY", None)
    process = await asyncio.create_subprocess_exec(
        sys.executable, EXAMPLES / name, env=variables, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


async def test_the_examples_work_against_the_demo(lab):
    demo = await lab.process([], command=["demo"])

    streamed = await output_of("stream_chat.py", demo)
    assert streamed.startswith("This answer comes from a simulated vLLM server")
    assert re.search(r"Served by http://127.0.0.1:\d+ \(\w+\)", streamed)

    rows = [line.split() for line in (await output_of("show_placement.py", demo)).splitlines()[1:]]
    assert len(rows) == 18
    visited = set()
    for topic, backend, _, cached, *_ in rows:
        assert (int(cached) > 0) == ((topic, backend) in visited)
        visited.add((topic, backend))
    assert len(visited) < 12  # The demo's own traffic may move a question now and then.
