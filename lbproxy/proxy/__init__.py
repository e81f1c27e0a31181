"""The HTTP path.

A `ClientConnection` parses a `Request`. The `Frontend` admits it and reads it into a `Call`. The
`Forwarder` gets it a backend and runs an `Exchange` there, which writes the answer to the client's
`Reply`; if that fails before any output, it gets another. Shared state is reached only through
`fleet.seam`.
"""
