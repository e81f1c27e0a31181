import contextlib
import ssl

import pytest
from aiohttp import ClientError

from lbproxy.fleet.sources.addresses import parse_source
from lbproxy.fleet.sources.kubernetes import watch_kubernetes
from tests.support.tls import plain_authority


@pytest.fixture(autouse=True)
def strict_as_from_python_3_13(monkeypatch):
    def create(*args, create=ssl.create_default_context, **options):
        context = create(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create)


@pytest.mark.parametrize("flaw", [None, "name", "chain"])
async def test_a_plain_private_ca_works_and_still_checks(lab, tmp_path, monkeypatch, flaw):
    _, chain = plain_authority(tmp_path, "DNS:other.test" if flaw == "name" else "IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(chain)
    if flaw == "chain":
        plain_authority(tmp_path, "IP:127.0.0.1")
    no_pods = {"metadata": {"resourceVersion": "1"}, "items": []}
    backend = await lab.backend(tls=tls, behave=lambda request: request.reply(body=no_pods))
    proxy = await lab.proxy([backend], backend_ca_file=tmp_path / "ca.crt")
    assert (await proxy.post()).status == (503 if flaw else 200)

    (tmp_path / "token").write_text("token")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(backend.port))
    monkeypatch.setenv("KUBERNETES_SERVICE_ACCOUNT_DIR", str(tmp_path))
    async with contextlib.aclosing(watch_kubernetes(parse_source("k8s://a/b:80"))) as watch:
        with (
            pytest.raises(ClientError, match="verify failed") if flaw else contextlib.nullcontext()
        ):
            assert await anext(watch) == []
