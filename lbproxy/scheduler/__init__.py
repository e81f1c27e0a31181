"""Decides where a request goes, and when. No sockets, no `await`, no clock of its own.

A request is described as a `Prompt`. The `Scheduler` asks a `Strategy` to pick a backend, and
counts the pick in the same step by handing out a `Reservation`. Start at `scheduler.py`.

    admission/   May it enter a cache? Conversations wait while the caches cannot keep them all.
    queue/       Can a backend start it? It waits under a cap, in a pause, or for a busy backend.
    placement/   Which backend? The ring, the load bound, the prefix index and the strategies.
"""
