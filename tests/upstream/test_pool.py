import ssl

import pytest
import trustme

from lbproxy.upstream import pool
from tests.support.backend import answer
from tests.support.lab import until


async def test_a_connection_is_reused_until_it_has_idled_too_long(lab, monkeypatch):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    await proxy.where()
    await proxy.where()
    first, second = backend.requests
    assert first.transport is second.transport
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    await second.closed.wait()
    assert await proxy.where() == backend.url


async def test_a_reused_connection_that_closes_unanswered_is_tried_afresh_without_blame(lab):
    def close_reused(request):
        reused = sum(each.transport is request.transport for each in request.backend.requests) > 1
        request.drop() if reused else answer(request)

    backends = await lab.backends(2, behave=close_reused)
    proxy = await lab.proxy(backends, strategy="prefix-hash")
    assert len({await proxy.where() for _ in range(30)}) == 1
    assert sum(len(backend.requests) for backend in backends) == 59
    assert await proxy.metric("retries_total") == 0


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.path = tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(authority.path)
    return authority


def serving_as(authority, name):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    return context


async def test_https_backends_are_verified(lab, authority):
    genuine = await lab.backend(tls=serving_as(authority, "127.0.0.1"))
    impostor = await lab.backend(tls=serving_as(authority, "other.test"))
    trusting = await lab.proxy([genuine, impostor], backend_ca_file=authority.path)
    assert await trusting.where({"model": "m", "stream": True}) == genuine.url
    assert await trusting.metric("backend_up", backend=impostor.url) == 0
    assert (await (await lab.proxy([genuine])).post()).status == 503
    assert impostor.requests == impostor.reads == []


async def test_an_address_from_dns_is_verified_and_addressed_by_its_name(lab, authority):
    backend = await lab.backend(tls=serving_as(authority, "localhost"))
    source = f"dns+https://localhost:{backend.port}"
    proxy = await lab.proxy([source], backend_ca_file=authority.path)
    assert await proxy.where() == backend.url
    assert backend.requests[0].header("host") == [f"localhost:{backend.port}"]


async def test_the_proxy_serves_https(lab, authority, tmp_path):
    chain = tmp_path / "chain.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain)
    backend = await lab.backend()
    proxy = await lab.proxy([backend], tls_cert_file=chain)
    trust = ssl.create_default_context(cafile=authority.path)
    assert await proxy.where({"model": "m", "stream": True}, ssl=trust) == backend.url


async def test_idle_connections_to_a_removed_backend_are_closed(lab, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.2)
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    await proxy.where()
    await proxy.core.fleet.remove(backend.url)
    await until(lambda: not backend.connections)
    assert await proxy.metric("backend_up") == 0
