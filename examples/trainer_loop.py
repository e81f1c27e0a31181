"""A trainer's loop under traffic: pause the fleet, reset its caches, load an adapter, resume.

It needs the `openai` package, a proxy with an admin key, and vLLM servers started as
docs/deploying.md says. ADAPTER is a LoRA adapter's folder on those servers:

    LBPROXY_ADMIN_KEY=... python examples/trainer_loop.py MODEL ADAPTER
"""

import asyncio
import os
import sys
from collections import Counter

import aiohttp
from openai import AsyncOpenAI

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1")
STEPS, ACTORS = 3, 4
POLICY = "policy"


async def main(base_model: str, adapter_path: str) -> None:
    client = AsyncOpenAI(base_url=BASE_URL, api_key=os.getenv("OPENAI_API_KEY", "-"), max_retries=0)
    admin = aiohttp.ClientSession(
        BASE_URL.rstrip("/").removesuffix("v1"),
        headers={"Authorization": f"Bearer {os.environ['LBPROXY_ADMIN_KEY']}"},
    )
    rollouts: asyncio.Queue[str] = asyncio.Queue()
    totals, model, training = Counter[str](), base_model, True

    async def fleet(route: str, body: dict | None = None) -> None:
        async with admin.post(f"admin/fleet/{route}", json=body) as response:
            if response.status != 200:
                raise RuntimeError(f"{route} failed: {await response.text()}")

    async def act(number: int) -> None:
        """Asks without a break, and knows nothing of the pauses."""
        while training:
            stream = await client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": f"Tell me a story about {number} foxes."}],
                max_tokens=24,
                stream=True,
                stream_options={"include_usage": True},
            )
            *_, ending, last = [chunk async for chunk in stream]
            totals.update(prompt=last.usage.prompt_tokens, output=last.usage.completion_tokens)
            totals[f"ended by {ending.choices[0].finish_reason}"] += 1
            rollouts.put_nowait(last.model)

    async with admin, client, asyncio.TaskGroup() as actors:
        for number in range(ACTORS):
            actors.create_task(act(number + 2))
        for step in range(1, STEPS + 1):
            batch = Counter([await rollouts.get() for _ in range(2 * ACTORS)])
            # A real trainer would now learn from the batch, and write the adapter.
            await fleet("pause?mode=keep")
            try:
                await fleet("reset_prefix_cache?reset_running_requests=true")
                adapter = {"lora_name": POLICY, "lora_path": adapter_path, "load_inplace": True}
                await fleet("v1/load_lora_adapter", adapter)
            finally:
                await fleet("resume")
            model = POLICY
            print(f"Step {step}: rollouts from {dict(batch)}", flush=True)
        training = False
    print(f"Totals: {dict(totals)}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
