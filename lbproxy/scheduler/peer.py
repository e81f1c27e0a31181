"""Follows another replica's `Journal`, as if its requests were our own."""

from collections.abc import Callable, Collection, Iterable

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.journal import End, Placement
from lbproxy.scheduler.placement.index import Entry
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import Waiter


class Peer:
    """Another replica's open requests, entered in our index, working sets and cache queue."""

    def __init__(self, pools: Splitter, find: Callable[[str], Backend | None]) -> None:
        self._scheduler, self._scheduler_of, self._find = pools.decoders, pools.scheduler_of, find
        self._open: dict[int, Entry | Waiter] = {}

    def hear(self, placements: Iterable[Placement], ends: Iterable[End]) -> None:
        for news in placements:
            sizes = [*news.block_ends, news.tokens]
            if 0 < len(news.blocks) == len(news.block_ends) and sizes == sorted(sizes):
                self._begin(news)
        for end in ends:
            self._end(end.number, served=end.served, in_tool_call=end.in_tool_call)

    def keep_only(self, numbers: Collection[int]) -> None:
        """End all other requests: news of them was lost, or the replica is gone."""
        for number in self._open.keys() - numbers:
            self._end(number, served=True)

    def _begin(self, news: Placement) -> None:
        prompt = Prompt(news.model, news.tokens, news.blocks, news.block_ends, None, news.affinity)
        prompt.priority, prompt.tenant, prompt.turn = news.priority, news.tenant, news.turn
        self._end(news.number, served=True)
        if not news.backend:
            self._open[news.number] = self._scheduler.admission.enqueue_remote(prompt)
        elif backend := self._find(news.backend):
            placer = self._scheduler_of(backend).placer
            match = placer.index.match(prompt)
            uncached = prompt.tokens - match.cached_on(backend)
            self._open[news.number] = placer.record(prompt, match, backend, uncached)

    def _end(self, number: int, *, served: bool, in_tool_call: bool | None = None) -> None:
        match self._open.pop(number, None):
            case Entry() as entry:
                self._scheduler_of(entry.backend).placer.close(
                    entry, prefilled=served, in_tool_call=in_tool_call
                )
            case Waiter() as waiter:
                self._scheduler.admission.remove(waiter, served=served)
