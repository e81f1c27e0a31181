"""Serves `/metrics` on a port of its own, without a key, from the core's process."""

import socket

from aiohttp import web

from lbproxy.observe.metrics import CONTENT_TYPE, Metrics


async def serve_metrics(metrics: Metrics, listener: socket.socket) -> web.AppRunner:
    """Start serving. The runner's `cleanup` ends it."""

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics.chunks(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.router.add_get("/metrics", scrape)
    # A scraper that has given up must neither cost a page nor delay the proxy's exit.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner
