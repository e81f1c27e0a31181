"""Admission: makes conversations wait while the KV caches cannot keep them all.

    admission.py     The rules: who goes at once, who waits, and who gives up a place.
    room.py          Which backend has room for a conversation, and who has to make room.
    working_set.py   Which conversations are resident on a backend.
    pauses.py        How long they stay so, and which turns a person has typed.
    cache.py         When admission starts and stops, and how large a cache really is.

`payoff.py`, `hit_sample.py` and `lru_stack.py` are the measurements behind `cache.py`.
"""
