"""Streams an answer through lbproxy with the `openai` client (`pip install openai`).

    python examples/stream_chat.py ["your question"]

It calls `lbproxy demo` unless OPENAI_BASE_URL and OPENAI_API_KEY say otherwise.
"""

import os
import sys

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
question = " ".join(sys.argv[1:]) or "Why is the sky blue?"

with client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": question}],
    stream=True,
) as stream:
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)

headers = stream.response.headers
print(f"\n\nServed by {headers.get('x-lbproxy-backend')} ({headers.get('x-lbproxy-reason')})")
