"""Helpers for tests of `/admin/fleet`."""

from tests.support.engine import Engine
from tests.support.lab import until

ADAPTER = {"lora_name": "tuned", "lora_path": "/adapters/1"}
LOAD, UNLOAD = "v1/load_lora_adapter", "v1/unload_lora_adapter"


class CachingEngine(Engine):
    """Caches by an adapter's name and path, as vLLM 0.32.0 does, whatever its weights.

    Each load reads the next version of the weights. An answer says which version computed the
    blocks that it came from.
    """

    def __init__(self, backend, *, resets=200, version="0.32.0"):
        super().__init__(backend, self._answer)
        self.resets, self._version = resets, version
        self.weights, self.path, self.blocks = 0, None, {}

    def compute(self, path, weights):
        return self.blocks.setdefault(path, weights)

    def _answer(self, request):
        request.reply(body={"weights": self.compute(self.path, self.weights)})

    def _receive(self, request):
        route, models = request.target[1:].partition("?")[0], self.backend.models
        listed = [card for card in models if card != "m"]
        if route == "version":
            request.reply(body={"version": self._version})
        elif route == "reset_prefix_cache":
            is_full = "reset_running_requests=true" in request.target
            status = self.resets if is_full or self.resets == 404 else 200
            success = status == 200 and (is_full or not self.busy)
            self.blocks = {} if success else self.blocks
            request.reply(status, {"success": success})
        elif route == LOAD and listed and not request.json.get("load_inplace"):
            request.reply(400, {"error": {"message": "has already been loaded"}})
        elif route == LOAD:
            self.weights, self.path = self.weights + 1, request.json["lora_path"]
            models[1:] = [{"id": request.json["lora_name"], "root": self.path, "parent": "m"}]
            request.reply(body=b"Success")
        elif route == UNLOAD:
            del models[1:]
            request.reply(200 if listed else 404, b"Success")
        else:
            super()._receive(request)


async def probes_pass(engine, count):
    """Lets time go by on the proxy's own clock."""

    def probes():
        return sum(read.target == "/health" for read in engine.backend.reads)

    before = probes()
    await until(lambda: probes() >= before + count)


def delay(engine, path):
    """Makes the server sit on calls to `path`. Returns a list of functions that answer them."""
    receive, answers = engine.backend.behave, []

    def behave(request):
        if request.target.startswith(path):
            answers.append(lambda: receive(request))
        else:
            receive(request)

    engine.backend.behave = behave
    return answers
