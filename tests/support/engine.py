"""vLLM's control routes for a test backend, answered as vLLM 0.32.0 does."""

import json
from urllib.parse import parse_qsl, urlsplit

from tests.support.backend import answer


class Engine:
    """`behave` answers the other requests."""

    def __init__(self, backend, behave=answer):
        self.backend, self.behave, self.url = backend, behave, backend.url
        self.paused = self.busy = False
        self.calls, self.served = [], []
        backend.behave = self._receive
        backend.pages["/is_paused"] = self._receive

    def _receive(self, request):
        target = urlsplit(request.target)
        query, models = dict(parse_qsl(target.query)), self.backend.models
        name = request.json.get("lora_name")
        if target.path in ("/is_paused", "/is_sleeping"):
            return request.reply(body={target.path[1:]: self.paused})
        if target.path.startswith(("/v1/chat", "/v1/responses")):
            assert not self.paused
            self.served.append(request)
            return self.behave(request)
        if target.path == "/tokenize":
            return request.reply(body={"count": 1})
        self.calls.append((request.method, request.target, request.body))
        match target.path:
            case "/pause" | "/sleep":
                self.paused = True
                request.reply(body={"status": "paused"} if target.path == "/pause" else b"")
            case "/resume":
                self.paused = False
                request.reply(body={"status": "resumed"})
            case "/wake_up":
                self.paused = "tags" in query
                request.reply(body={"status": "sleeping" if self.paused else "awake"})
            case "/reset_prefix_cache":
                request.reply(body={"success": not self.busy})
            case "/abort_requests":
                request.reply(body={"aborted": len(json.loads(request.body))})
            case "/v1/load_lora_adapter" if request.json["lora_path"] != "missing":
                models.append(name)
                request.reply(body=f"Success: LoRA adapter '{name}' added successfully.".encode())
            case "/v1/unload_lora_adapter" if name in models:
                models.remove(name)
                request.reply(body=f"Success: LoRA adapter '{name}' removed successfully.".encode())
            case _:
                request.reply(404, {"detail": "Not Found"})
        return None


async def engines(lab, count, behave=answer, **options):
    return [Engine(await lab.backend(**options), behave) for _ in range(count)]


async def fleet(proxy, route, body=b""):
    """Return the status and the results."""
    response = await proxy.post(
        body, f"/admin/fleet/{route}", headers={"Authorization": "Bearer boss"}
    )
    return response.status, json.loads(response.body).get("results")
