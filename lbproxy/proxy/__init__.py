"""The request path.

aiohttp's `Server` gives each request to the `Handler`, which admits it and reads it into a `Call`.
A *flow* makes one or more *attempts*. Each takes a `Lease` from the request's `Ticket` and yields
a backend's `Answer`, which the flow reads, or relays to the client's `Reply`. Shared state is
reached only through `core.contract`.
"""
