"""Follows another replica's `Journal`, as if its requests were our own."""

from collections.abc import Callable, Collection, Iterable

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.journal import End, News, Placement, Sent
from lbproxy.scheduler.placement.index import Entry
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import Waiter


class Peer:
    """Another replica's open requests, entered in our index, working sets and cache queue."""

    def __init__(self, pools: Splitter, find: Callable[[str], Backend | None]) -> None:
        self._scheduler, self._scheduler_of, self._find = pools.decoders, pools.scheduler_of, find
        self._open: dict[int, Entry | Waiter] = {}

    def hear(self, news: Iterable[News]) -> None:
        for item in news:
            match item:
                case Placement() if _is_well_formed(item):
                    self._begin(item)
                case Sent():
                    self._note_sent(item.number)
                case End():
                    if item.served:  # In case its `Sent` was lost.
                        self._note_sent(item.number)
                    self._end(item.number, served=item.served, in_tool_call=item.in_tool_call)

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

    def _note_sent(self, number: int) -> None:
        entry = self._open.get(number)
        if isinstance(entry, Entry) and entry.residency and not entry.residency.is_sent:
            self._scheduler_of(entry.backend).placer.working_set.note_sent(entry.residency)

    def _end(self, number: int, *, served: bool, in_tool_call: bool | None = None) -> None:
        match self._open.pop(number, None):
            case Entry() as entry:
                # What a replica still held when it died never reached the backend.
                served &= entry.residency is None or entry.residency.is_sent
                self._scheduler_of(entry.backend).placer.close(
                    entry, prefilled=served, in_tool_call=in_tool_call
                )
            case Waiter() as waiter:
                self._scheduler.admission.remove(waiter, served=served)


def _is_well_formed(news: Placement) -> bool:
    sizes = [*news.block_ends, news.tokens]
    return 0 < len(news.blocks) == len(news.block_ends) and sizes == sorted(sizes)
