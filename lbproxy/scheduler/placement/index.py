"""The prefix index: remembers which prefixes went to which backend, to predict cache hits.

It is a radix tree over the prompts' block hashes. Blocks that have always been sent together form
one `Node`, so a request costs a look-up for each fork in its history, not for each block. Hashes
are chained, so a node is found by its first block and matched by its last.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Iterator
from copy import copy
from itertools import count, islice
from math import exp

import msgspec

from lbproxy.scheduler.admission.hit_sample import Lookup
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.prompt import Prompt

# Past either limit, the nodes that were used longest ago are forgotten.
MAX_BYTES, BYTES_PER_BACKEND = 128 << 20, 4 << 20
_NODE_BYTES, _BLOCK_BYTES, _COPY_BYTES = 900, 9, 70  # About what CPython takes for each.
HEAT_MEMORY = 32  # Heat falls to 1/e in this many requests per backend.
# Token counts are estimates, and forgetting what a backend still has is the costlier mistake.
CAPACITY_MARGIN = 1.2


class Node(msgspec.Struct, eq=False, gc=False):
    """Consecutive blocks that have always been sent together."""

    blocks: "array[int]"
    tokens: int
    heat: float
    """How many recent prompts have branched from it, as of `used_at`."""
    used_at: int
    copies: dict[int, int]
    """The ids of the caches that it went to, oldest first, each with `Cache.written` then."""
    is_leaf: bool
    """A prompt ended with it, and no other node follows it."""
    parent: "Node | None"
    refs: dict[Backend, int]
    """For each backend whose working set it is in: the residencies and children that need it."""
    residency: "Residency | None" = None
    """That of the latest prompt that included it."""

    def grow(self, tokens: int) -> None:
        self.tokens += tokens
        for backend in self.refs:
            backend.cache.working_set += tokens

    def retain(self, backend: Backend) -> None:
        node: Node | None = self
        while node and backend not in node.refs:
            node.refs[backend] = 1
            backend.cache.working_set += node.tokens
            node = node.parent
        if node:
            node.refs[backend] += 1

    def release(self, backend: Backend) -> None:
        node: Node | None = self
        while node and node.refs[backend] == 1:
            del node.refs[backend]
            backend.cache.working_set -= node.tokens
            node = node.parent
        if node:
            node.refs[backend] -= 1


class Residency(msgspec.Struct, eq=False, gc=False):
    """One turn's place in a backend's working set: while it is open, and for a pause after."""

    backend: Backend
    cache_id: int
    node: Node | None
    """The last node of its prompt; None once it has left the working set."""
    lookup: Lookup
    tokens: int
    session: int | None
    began_at: float
    before: "Residency | None"
    """While it is open, its conversation's previous turn."""
    ended_at: float | None = None
    ended_in_tool_call: bool | None = None
    """None while it is open, and if its answer had no proper end."""
    uses_tools: bool = False
    """Its body declares tools, or has a tool's result."""
    agent_mark: int = 0
    """Above 0 while its conversation seems to send commands' output as a user's text."""
    awaited: int = 0
    """Next turns that wait for a backend. While there are any, it does not expire."""
    own: int = 0
    """The tokens that it shares with nobody, until a later turn takes them over."""
    stamp: int = 0
    """Where those lie in the backend's `LruStack`, once it has been sent."""
    turns: int = 1
    """How many its conversation has had since it became resident."""
    is_sent: bool = False
    """It has left the proxy."""
    returned: bool = False
    """Its conversation's next turn has arrived."""
    is_dismissed: bool = False
    """It leaves the working set as soon as it ends."""
    leaving: int = 0
    """The tokens that it gave up before its pause was over."""

    @property
    def finished_task(self) -> bool:
        """An agent has answered without a tool call, so a person has to read it and reply."""
        return self.uses_tools and self.ended_in_tool_call is False


class Entry(msgspec.Struct, gc=False):
    """What one placement found in the index and added to it, should it have to be taken back."""

    prompt: Prompt
    backend: Backend
    known_blocks: int
    new_tokens: int
    matched_tokens: int
    continues: bool
    last_copy: tuple[int, int, int]
    """These three are the `Match`'s from before the placement, which explain a cache miss."""
    residency: Residency | None = None


class Match:
    """The indexed nodes with which a prompt starts."""

    __slots__ = ("blocks", "continues", "path", "tokens")

    def __init__(self) -> None:
        self.path: list[tuple[Node, int, int]] = []
        """Each node, with the prompt's blocks and tokens up to the end of what matched."""
        self.blocks = self.tokens = 0
        self.continues = False
        """Whether the prompt contains the whole of an earlier one that nothing has followed yet."""

    def cached_on(self, backend: Backend) -> int:
        """The leading tokens that the backend probably has."""
        cache = backend.cache
        cached, cache_id, oldest = 0, cache.id, cache.written - CAPACITY_MARGIN * cache.tokens
        for node, _, tokens in self.path:
            written = node.copies.get(cache_id)
            if written is None or written < oldest:
                break
            cached = tokens
        # A cache that overflows has no room for more than its working set.
        return min(cached, self.live_on(backend)) if cache.overflows else cached

    def sent_to(self, backend: Backend) -> int:
        """The leading blocks that have gone to the backend, however long ago."""
        sent = 0
        for node, blocks, _ in self.path:
            if backend.cache.id not in node.copies:
                break
            sent = blocks
        return sent

    def last_copy(self) -> tuple[int, int, int]:
        """The furthest tokens that a backend has computed: their start, their end, their cache."""
        end = cache_id = 0
        for node, _, tokens in reversed(self.path):
            latest = next(reversed(node.copies), 0)
            if not cache_id:
                end, cache_id = tokens, latest
            elif latest != cache_id:
                return tokens, end, cache_id
        return 0, end if cache_id else 0, cache_id

    def live_on(self, backend: Backend) -> int:
        """The leading tokens that are in the backend's working set."""
        for node, _, tokens in reversed(self.path):
            if backend in node.refs:
                return tokens
        return 0

    def live_tokens(self) -> int:
        return max((tokens for node, _, tokens in self.path if node.refs), default=0)


class Index:
    """The tree of prefixes that have been sent, bounded in memory."""

    def __init__(self) -> None:
        self._by_first_block: dict[int, Node] = {}
        self._by_age: OrderedDict[Node, None] = OrderedDict()
        self._backends: dict[int, Backend] = {}
        self._cache_ids = count(1)
        self._requests = self._bytes = self._max_bytes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def resize(self, backends: Collection[Backend]) -> None:
        for backend in backends:
            backend.cache.id = backend.cache.id or next(self._cache_ids)
        self._backends = {backend.cache.id: backend for backend in backends}
        self._max_bytes = min(MAX_BYTES, BYTES_PER_BACKEND * len(backends))

    def forget(self, backend: Backend) -> None:
        if self._backends.pop(backend.cache.id, None):
            backend.cache.restart(next(self._cache_ids))
            self._backends[backend.cache.id] = backend

    def heat(self, node: Node) -> float:
        age = self._requests - node.used_at
        return node.heat * exp(-age / (HEAT_MEMORY * (len(self._backends) or 1)))

    def backends_with(self, node: Node, limit: int) -> Iterator[Backend]:
        """Of the last `limit` backends that the node went to, those that probably still have it."""
        return (
            backend
            for cache_id, written in islice(reversed(node.copies.items()), limit)
            if (backend := self._backends.get(cache_id))
            and backend.cache.written - written <= CAPACITY_MARGIN * backend.cache.tokens
        )

    def match(self, prompt: Prompt) -> Match:
        match, blocks, start = Match(), prompt.blocks, 0
        while start < len(blocks) and (node := self._by_first_block.get(blocks[start])):
            shared = _shared_blocks(node.blocks, blocks, start)
            start += shared
            match.blocks, match.tokens = start, prompt.block_ends[start - 1]
            match.path.append((node, start, match.tokens))
            if shared < len(node.blocks):
                break
            if node.is_leaf:
                match.continues = True
                break
        return match

    def record(self, prompt: Prompt, match: Match, backend: Backend, new_tokens: int) -> list[Node]:
        """Note where the prompt went, and return its nodes. `match` must be fresh."""
        self._requests += 1
        backend.cache.written += new_tokens
        cache_id, written = backend.cache.id, backend.cache.written
        # Tails first, so that they are evicted before their heads.
        for node in reversed(nodes := self._nodes_of(prompt, match, cache_id)):
            # Only forks make heat. A long chat, or many samples of one prompt, is best kept whole.
            node.heat = 1 if node.is_leaf else self.heat(node) + 1
            node.used_at = self._requests
            if node.copies.pop(cache_id, None) is None:
                self._count_new_copy(node)
            node.copies[cache_id] = written
            self._by_age.move_to_end(node)
        while self._bytes > self._max_bytes and self._by_age:
            node, _ = self._by_age.popitem(last=False)
            self._by_first_block.pop(node.blocks[0], None)
            self._bytes -= _NODE_BYTES + _BLOCK_BYTES * len(node.blocks)
            self._bytes -= _COPY_BYTES * len(node.copies)
        return nodes

    def retract(self, entry: Entry) -> None:
        """Take back a placement whose prompt was not prefilled, once its residency has ended."""
        prompt, backend, known = entry.prompt, entry.backend, entry.known_blocks
        backend.cache.written -= entry.new_tokens
        for node, end, _ in reversed(self.match(prompt).path):
            if end <= known or node.blocks[-1] != prompt.blocks[end - 1]:
                return
            if end - known < len(node.blocks):  # It had lengthened this node.
                del node.blocks[known - end :]
                self._bytes -= _BLOCK_BYTES * (end - known)
                node.grow(prompt.block_ends[known - 1] - prompt.block_ends[end - 1])
            elif backend not in node.refs and node.copies.pop(backend.cache.id, None) is not None:
                self._bytes -= _COPY_BYTES

    def last_backend(self, node: Node) -> Backend | None:
        """Where the node went last, however long ago."""
        return self._backends.get(next(reversed(node.copies), 0))

    def _count_new_copy(self, node: Node) -> None:
        self._bytes += _COPY_BYTES
        if len(node.copies) >= len(self._backends):  # Then some have restarted or left.
            for cache_id in node.copies.keys() - self._backends.keys():
                del node.copies[cache_id]
                self._bytes -= _COPY_BYTES

    def _nodes_of(self, prompt: Prompt, match: Match, cache_id: int) -> list[Node]:
        """Split, lengthen and add nodes until some of them cover the prompt exactly."""
        nodes = [node for node, _, _ in match.path]
        if nodes:
            _, start, start_tokens = match.path[-2] if len(nodes) > 1 else (None, 0, 0)
            if match.blocks - start < len(nodes[-1].blocks):
                nodes[-1] = self._split(
                    nodes[-1], match.blocks - start, match.tokens - start_tokens
                )
        if match.blocks == len(prompt.blocks):
            return nodes
        blocks = array("Q", prompt.blocks[match.blocks :])
        tokens = prompt.block_ends[-1] - match.tokens
        self._bytes += _BLOCK_BYTES * len(blocks)
        if match.continues and nodes[-1].copies.keys() == {cache_id}:
            nodes[-1].blocks += blocks
            nodes[-1].grow(tokens)
            return nodes
        if nodes:
            nodes[-1].is_leaf = False
        leaf = Node(blocks, tokens, 0, 0, {}, True, nodes[-1] if nodes else None, {})
        return [*nodes, self._insert(leaf)]

    def _split(self, node: Node, blocks: int, tokens: int) -> Node:
        """Return the node's head as a new node; the tail keeps the old one's age."""
        head = copy(node)
        head.blocks, head.tokens, head.is_leaf = node.blocks[:blocks], tokens, False
        head.copies, head.refs = dict(node.copies), dict.fromkeys(node.refs, 1)
        node.blocks, node.tokens, node.parent = node.blocks[blocks:], node.tokens - tokens, head
        self._by_first_block[node.blocks[0]] = node
        return self._insert(head)

    def _insert(self, node: Node) -> Node:
        self._by_first_block[node.blocks[0]] = node
        self._by_age[node] = None
        self._bytes += _NODE_BYTES + _COPY_BYTES * len(node.copies)
        return node


def _shared_blocks(node: "array[int]", blocks: list[int], start: int) -> int:
    length = min(len(node), len(blocks) - start)
    if node[length - 1] == blocks[start + length - 1]:
        return length
    return bisect_left(range(length), True, key=lambda i: node[i] != blocks[start + i])
