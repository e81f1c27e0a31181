"""The request's log line."""

import asyncio
import json

import pytest

from lbproxy.dispatch.contract import RequestRecord
from lbproxy.observe.logs import STDERR, RequestLog


async def line_of(monkeypatch, log_format, **fields):
    written = asyncio.Queue()
    monkeypatch.setattr(STDERR, "write", written.put_nowait)
    RequestLog(log_format).write(None, RequestRecord("a", "/v1/chat/completions", **fields), None)
    return await written.get()


@pytest.mark.parametrize(
    ("resumes", "count"), [((), 0), (("unsafe",), 0), (("resumed", "resumed", "failed"), 2)]
)
async def test_it_counts_only_the_cuts_that_were_resumed(monkeypatch, resumes, count):
    text = await line_of(monkeypatch, "text", resumes=resumes)
    assert [word for word in text.split() if "resumes" in word] == [f"resumes={count}"] * (
        count > 0
    )
    assert json.loads(await line_of(monkeypatch, "json", resumes=resumes))["resumes"] == count
