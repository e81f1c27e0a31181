"""The HTTP path.

The `Frontend` admits a request and reads it into a `Call`. `forward` gets it a backend and runs
an `Exchange` there, which writes the answer to the client's `Reply`; if that fails before any
output, it gets another. Shared state is reached only through `fleet.seam`.
"""
