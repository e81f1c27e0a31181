"""The APIs that the proxy understands. Each gets a route at its path."""

from lbproxy.vllm import audio, chat, messages, other, responses
from lbproxy.vllm.api import Api

CHAT = chat.Chat()
OTHER, AUDIO = other.Other(), audio.Audio()
APIS: tuple[Api, ...] = (
    CHAT,
    chat.Completions(),
    messages.Messages(),
    responses.Responses(),
    other.Generate(),
)


def api_for_errors(path: str) -> Api:
    """A client expects an API's form of errors on the paths below that API's own, too."""
    return next((api for api in APIS if path.startswith(api.path)), OTHER)
