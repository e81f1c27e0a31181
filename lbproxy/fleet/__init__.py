"""Which backends exist, and which of them can take requests.

`sources/` lists servers as `Target`s. The `Fleet` keeps a `Member` for each backend, and passes its
changes on to the scheduler. A member's `Health` follows the `Prober`, the `StallJudge` and the
outcomes of requests. The `Catalog` knows who serves which model, and `FleetCommands` applies an
admin's pauses, aborts and adapters.
"""
