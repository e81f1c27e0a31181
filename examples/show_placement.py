"""Asks three questions about each of six documents, and shows which backend each one reached.

    python examples/show_placement.py

It calls `lbproxy demo` unless OPENAI_BASE_URL and OPENAI_API_KEY say otherwise. vLLM reports
cached tokens only when it runs with --enable-prompt-tokens-details.
"""

import json
import os
from http.client import HTTPResponse
from urllib.request import Request, urlopen

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1").rstrip("/")
HEADERS = {
    "Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}",
    "Content-Type": "application/json",
}
TOPICS = ("bees", "bridges", "cheese", "glaciers", "pianos", "tides")
QUESTIONS = ("Summarise it.", "What is missing?", "Give it a title.")


def call(path: str, body: object = None) -> HTTPResponse:
    data = None if body is None else json.dumps(body).encode()
    response: HTTPResponse = urlopen(Request(BASE_URL + path, data, HEADERS), timeout=120)
    return response


with call("/models") as response:
    model = json.load(response)["data"][0]["id"]

print(f"{'DOCUMENT':10}{'BACKEND':28}{'REASON':10}CACHED TOKENS")
for topic in TOPICS:
    document = f"This is a long report on {topic}. " * 150
    for question in QUESTIONS:
        messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
        body = {"model": model, "messages": messages, "max_tokens": 1}
        with call("/chat/completions", body) as response:
            usage = json.load(response)["usage"]
        backend = response.headers.get("x-lbproxy-backend", "hidden")
        reason = response.headers.get("x-lbproxy-reason", "hidden")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", "?")
        print(f"{topic:10}{backend:27} {reason:10}{cached} of {usage['prompt_tokens']}")
