"""Prefill and decode on separate servers. docs/split.md has the user's view.

A split request has two *legs*. The prefill leg computes the prompt on a prefill server, which pins
the KV blocks and answers with `kv_transfer_params`: the *handle*, in docs and metrics. The decode
leg takes that handle to a decode server, or *decoder*, which pulls the blocks and generates.

    splittable.py, splitter.py    whether to split a request, and with which prefill server
    ticket.py                     both legs' reservations, and what follows a failure
    prefill.py, transfer.py       sending the legs
    pinned_blocks.py              seeing that pinned blocks are pulled, freed or left to expire
"""
