"""Takes requests to backends, and decides what follows when an attempt fails.

Each request has a `Ticket`, from which it takes a `Lease` on a backend for each attempt. An attempt
ends in an `Outcome`, and the request's `Failures` say whom that blames and whether it may move.
`contract.py` is all that the request path knows of this, in one process or across two.
"""
