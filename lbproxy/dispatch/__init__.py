"""All that requests share, behind one `contract`.

Each request has a `Ticket`, from which it takes a `Lease` for each attempt; `tickets` decides where
it goes, and whether it may move after a failure. *Workers* reach the same core over a `Link`.
*Replicas* are whole proxies on several machines, which tell each other their load through Redis.
"""
