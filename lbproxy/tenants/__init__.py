"""Keys, terms, bills and aliases.

`access` finds a request's tenant. `policy` checks and changes the request, with `caches`, `ids`
and `aliases`, and has `charge` estimate its tokens. In the core, `limits` takes that charge on
entry, and `accounts` turns the finished request into a bill and settles it.
"""
