import os

import anthropic
import openai
import pytest


class Fleet:
    def __init__(self, lab):
        self._lab, self.urls = lab, os.environ["VLLM_URLS"].split(",")
        self._key = os.environ.get("VLLM_API_KEY", "")

    async def proxy(self, urls=None, **settings):
        proxy = await self._lab.process(
            urls or self.urls, backend_api_key=self._key, health_interval=2, **settings
        )
        proxy.openai = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="x", max_retries=0)
        proxy.anthropic = anthropic.AsyncAnthropic(base_url=proxy.url, api_key="x", max_retries=0)
        proxy.cards = (await proxy.openai.models.list()).data
        proxy.model = next(card.id for card in proxy.cards if not card.parent)
        return proxy


@pytest.fixture
def fleet(lab):
    return Fleet(lab)
