"""The causes of misses against real vLLM, started with `--enable-prompt-tokens-details`.

VLLM_URLS=http://gpu-1:8000 pytest -m vllm -s -k misses

The tools' test needs a tool parser, and a chat template that renders tools. If the model's does
not, start vLLM with `--trust-request-chat-template` and set VLLM_TRUSTS_TEMPLATES=1.
"""

import json
import os
import random
import re

import pytest

from lbproxy.misses.causes import CAUSES
from tests.support.lab import until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

WORDS = ("answer", "brief", "check", "every", "file", "first", "never", "read", "rule", "the")
TURNS = 3
WITH_TOOLS = (
    "{{ messages[0].content }}\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages[1:] %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


def plain(system, tools, turn):
    return {"messages": [{"role": "system", "content": system}]}


def clock(system, tools, turn):
    return {"messages": [{"role": "system", "content": f"It is 9:0{turn}. {system}"}]}


def shuffled(system, tools, turn):
    fields = {"tools": tools[turn:] + tools[:turn], "tool_choice": "auto"}
    if os.environ.get("VLLM_TRUSTS_TEMPLATES"):
        fields["chat_template"] = WITH_TOOLS
    return plain(system[:400], tools, turn) | fields


@pytest.mark.parametrize(
    ("habit", "place"), [(plain, None), (clock, "system"), (shuffled, "tools")]
)
async def test_a_change_is_named_and_the_causes_sum_to_vllms_count(fleet, habit, place):
    proxy, system, history, uncached = await fleet.proxy(fleet.urls[:1]), prose(280), [], 0
    functions = [{"name": f"tool_{n}", "description": prose(50)} for n in range(4)]
    tools = [{"type": "function", "function": function} for function in functions]
    for turn in range(TURNS):
        history.append({"role": "user", "content": prose(15)})
        body = habit(system, tools, turn) | {"model": proxy.model, "max_tokens": 4}
        body["messages"] += history
        answer = json.loads((await proxy.post(body)).body)
        usage = answer["usage"]
        uncached += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        text = answer["choices"][0]["message"]["content"]
        history.append({"role": "assistant", "content": text or "Done."})

    await until(lambda: proxy.log.count(" miss=") == TURNS)
    told = {cause: await proxy.metric("uncached_tokens_total", cause=cause) for cause in CAUSES}
    print(f"\n{habit.__name__}: vLLM computed {uncached} tokens; the proxy says {told}")
    assert sum(told.values()) == uncached
    assert told["new"] + told["changed"] == uncached
    assert re.findall(r"changed_at=(\S+)", proxy.log) == [place] * (TURNS - 1) * bool(place)
