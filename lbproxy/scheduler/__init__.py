"""Decides where a request goes. No sockets, no `await`, no clock of its own.

A body is described as a `Prompt`. The `Scheduler` asks a `Strategy` to pick among the
`Candidates`, which know the `Ring`, the load bound and the prefix `Index`, and counts the pick
in the same step by handing out a `Reservation`. A request that cannot go yet waits in the `Queue`.
Before all that, `Admission` may hold it until a `Cache` has room for its conversation.
"""
