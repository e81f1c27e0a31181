"""A change in any recorded value here would empty every user's caches on upgrade."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.ring import Ring
from tests.scheduler.harness import Harness, chat

RING_OWNERS = "32233110202010332313111001332330021333303"
PREFIX_HASH_OWNERS = "0012030302031023310011012130110320323022"
KEYS = range(0, 2**64, 2**64 // 4000)


def ring_of(backends):
    ring = Ring(replication=256)
    for backend in backends:
        ring.add({backend: backend.weight})
    return ring


def fleet(count):
    return [Backend(f"http://vllm-{number}:8000") for number in range(count)]


def owners(ring, backends, keys=KEYS):
    return [next(ring.walk(key, backends)) for key in keys]


def digits(backends):
    return "".join(backend.name[len("http://vllm-")] for backend in backends)


def prefix_hash_owners(reverse=False):
    harness = Harness(0, strategy="prefix-hash")
    harness.scheduler.add(fleet(4)[:: -1 if reverse else 1])
    return digits(harness.serve(chat(f"Question {n}", system="Be brief.")) for n in range(40))


def test_the_ring_matches_its_record():
    backends = fleet(4)
    assert digits(owners(ring_of(backends), backends, KEYS[::100])) == RING_OWNERS


def test_prefix_hash_matches_its_record():
    assert prefix_hash_owners() == PREFIX_HASH_OWNERS


def test_another_process_with_another_order_and_hash_seed_agrees():
    program = (
        "from tests.scheduler.placement.test_ring_vectors import *; print(prefix_hash_owners(True))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        text=True,
    )
    assert output.strip() == PREFIX_HASH_OWNERS


def test_a_fifth_backend_takes_about_a_fifth_of_the_keys_and_moves_no_other():
    backends = fleet(5)
    ring = ring_of(backends[:4])
    before = owners(ring, backends[:4])
    ring.add({backends[4]: 1})
    moved = [new for old, new in zip(before, owners(ring, backends), strict=True) if old is not new]
    assert set(moved) == {backends[4]}
    assert 0.16 < len(moved) / len(KEYS) < 0.24

    ring.remove([backends[4]])
    assert owners(ring, backends[:4]) == before


def test_keys_are_shared_by_weight():
    backends = [Backend("a", 1), Backend("b", 3)]
    shares = Counter(owners(ring_of(backends), backends))
    assert 0.7 < shares[backends[1]] / len(KEYS) < 0.8


def test_a_walk_yields_each_wanted_backend_once_from_either_end_of_the_ring():
    backends = fleet(6)
    for key in (0, 2**64 - 1):
        walked = list(ring_of(backends).walk(key, backends[1:]))
        assert sorted(walked, key=backends.index) == backends[1:]
