"""Which backends exist and are fit, and what becomes of a request that fails on one.

Sources yield `Target`s. The `Fleet` keeps a `Member` for each, whose `Health` is fed by probes
and by traffic, and tells the scheduler. The `Dispatcher` gives each request a `Ticket`: its one
way to a backend, and to another if that one fails.
"""
