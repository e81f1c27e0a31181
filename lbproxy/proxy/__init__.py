"""The request path: from a client's connection to a backend and back.

aiohttp's `Server` gives each request to the `Handler`, which runs an `Exchange` for it. That reads
an `UpstreamRequest`, makes `Attempts` until a backend's `UpstreamResponse` is worth passing on, and
writes it to the `ClientResponse`. Shared state is reached only through `dispatch/contract.py`.
"""
