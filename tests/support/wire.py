"""Requests and answers as raw bytes."""

import json

from tests.support.lab import chat

BODY = json.dumps(chat()).encode()
STREAM_BODY = json.dumps(chat(stream=True)).encode()


def post(body=BODY, extra=b"", version=b"1.1"):
    head = b"POST /v1/chat/completions HTTP/%b\r\nHost: x\r\n%b" % (version, extra)
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


async def read_answer(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.lower().partition(b"content-length: ")[2].partition(b"\r")[0])
    return int(head.split()[1]), head, await reader.readexactly(length)
