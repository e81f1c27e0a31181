"""A small HTTP/1.1 client that hands a reply to a `Listener` as its bytes arrive.

aiohttp's client costs more per request than the rest of the proxy together. Traffic and probes
both use this one, so a probe takes the path that requests take.
"""
