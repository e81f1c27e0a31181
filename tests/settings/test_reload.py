import asyncio
import os
import signal
import ssl
from collections import Counter

import pytest
import trustme

from tests.support.backend import DONE, TOKEN, answer, hold
from tests.support.lab import chat, until


def key(text):
    return {"headers": {"x-api-key": text}}


async def test_under_load_with_two_workers_everything_changes_and_nothing_fails(lab, tmp_path):
    def put(**contents):
        for name, content in contents.items():
            (tmp_path / name).write_text(content)

    def identity(authority):
        issued = authority.issue_cert("127.0.0.1")
        pems = (issued.cert_chain_pems[0], issued.private_key_pem)
        return dict(zip(("tls_cert", "tls_key"), (p.bytes().decode() for p in pems), strict=True))

    def trusting(*authorities):
        return ssl.create_default_context(
            cadata="".join(each.cert_pem.bytes().decode() for each in authorities)
        )

    old_ca, new_ca = trustme.CA(), trustme.CA(key_type=trustme.KeyType.RSA)
    put(api_keys="a:stays\nb:old", tenants="[tenants.b]", **identity(old_ca))
    put(models='[aliases]\nprod = "v1"')
    v1, v2, slow = [await lab.backend(models=[name]) for name in ("v1", "v2", "slow")]
    slow.behave = hold
    names = ("api_keys", "tenants", "models", "tls_cert", "tls_key")
    proxy = await lab.process([v1, v2, slow], workers=2, **{f"{name}_file": name for name in names})
    both, only_new, statuses, running = trusting(old_ca, new_ca), trusting(new_ca), Counter(), True

    async def ask(secret, tls=both):
        headers = {"x-api-key": secret, "Connection": "close"}  # So that both workers get some.
        return await proxy.post(chat(model="prod", stream=True), headers=headers, ssl=tls)

    async def client():
        while running:
            statuses[(await ask("stays")).status] += 1

    long_call = proxy.begin(chat(model="slow", stream=True), ssl=both, **key("old"))
    await until(lambda: slow.requests)
    slow.requests[0].open_stream(TOKEN)
    clients = asyncio.gather(*(client() for _ in range(4)))
    await until(lambda: statuses[200] > 20)
    put(api_keys="a:stays\nb:new", tenants="[tenants.b]\nrequests_per_minute = 3")
    put(models='[aliases]\nprod = "v2"', **identity(new_ca))
    await until(lambda: proxy.log.count("Reloaded") == 4)
    os.killpg(proxy.process.pid, signal.SIGHUP)
    await until(lambda: len(v2.requests) > 20 and "files again" in proxy.log)

    assert {(await ask("old", only_new)).status for _ in range(12)} == {401}
    limited = [await ask("new", only_new) for _ in range(12)]
    assert [response.status for response in limited] == [200] * 3 + [429] * 9
    assert {response.headers["x-lbproxy-backend"] for response in limited[:3]} == {v2.url}
    running = False
    await clients
    slow.requests[0].end(DONE)
    assert (statuses.keys(), (await long_call).body) == ({200}, TOKEN + DONE)
    assert "WARNING" not in proxy.log.replace("WARNING Cannot read the models", "")

    # A worker that is replaced gets what holds, not what the files have come to.
    put(tls_key="", api_keys="")
    await until(lambda: proxy.log.count("last good one stays") == 2)
    listed = await asyncio.create_subprocess_exec(
        *("ps", "-o", "pid=", "--ppid", str(proxy.process.pid)), stdout=asyncio.subprocess.PIPE
    )
    for worker in (await listed.communicate())[0].split():
        os.kill(int(worker), signal.SIGKILL)
    await until(lambda: proxy.log.count("starting another") == 2)
    assert [(await ask(each, only_new)).status for each in ("stays", "old")] == [200, 401]


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *(("api_keys", text) for text in ("# Nobody", "[]", ",", "\ufeff", None)),
        *(("tenants", text) for text in ("\n", "[tenants.a")),
    ],
)
async def test_a_bad_file_keeps_the_last_good_one_and_stops_no_other(
    lab, tmp_path, caplog, name, bad
):
    good = {"api_keys": "a:one", "tenants": '[tenants.a]\nmodels = ["n"]', "admin_key": "boss"}
    for each, text in good.items():
        (tmp_path / each).write_text(text)
    files = {f"{each}_file": tmp_path / each for each in good}
    proxy = await lab.proxy([await lab.backend()], **files)
    (tmp_path / name).unlink()
    if bad:
        (tmp_path / name).write_text(bad)
    await until(lambda: "last good one stays" in caplog.text)

    async def admits_chief():
        return (await proxy.get("/admin/status", **key("chief"))).status == 200

    (tmp_path / "admin_key").write_text("chief")
    await until(admits_chief)
    assert [(await proxy.post(**key(each))).status for each in ("", "one")] == [401, 404]
    (warning,) = (line for line in caplog.messages if "last good" in line)
    assert str(tmp_path / name) in warning

    failed = proxy.core.reloader.failed
    assert [*failed] == [f"{name}_file"] and warning.endswith(failed[f"{name}_file"])
    (tmp_path / name).write_text(good[name])
    await until(lambda: not failed)


async def test_a_signal_has_the_backends_key_and_ca_read_at_once(lab, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    backend = await lab.backend(tls=tls, behave=answer)
    backend.key = "new"
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca")
    (tmp_path / "key").write_text("old")
    files = {"backend_ca_file": "ca", "backend_api_key_file": "key"}
    proxy = await lab.process([], admin_key="boss", health_interval=3600, **files)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    (tmp_path / "key").write_text("new")
    proxy.process.send_signal(signal.SIGHUP)
    await until(lambda: proxy.log.count("Reloaded") == 2)
    await proxy.post({"backend": backend.url}, "/admin/add", **key("boss"))
    assert await proxy.where() == backend.url
    assert backend.reads[0].header("authorization") == ["Bearer new"]


async def test_a_pipe_is_read_once_and_holds_up_no_other_file(lab, tmp_path):
    os.mkfifo(tmp_path / "keys")
    (tmp_path / "admin").write_text("boss")
    writer = await asyncio.create_subprocess_exec("sh", "-c", "echo one >keys", cwd=tmp_path)
    proxy = await lab.process([await lab.backend()], api_keys_file="keys", admin_key_file="admin")
    await writer.wait()
    (tmp_path / "admin").write_text("chief")
    await until(lambda: "Reloaded" in proxy.log)
    assert (await proxy.post(**key("one"))).status == 200


async def test_a_misspelt_tenant_gets_a_warning_with_the_nearest_name(lab, tmp_path, caplog):
    (tenants := tmp_path / "tenants").write_text("[tenants.bacth]\n[tenants.default]")
    proxy = await lab.proxy([await lab.backend()], api_keys="chat:1,batch:2", tenants_file=tenants)
    reloader = proxy.core.reloader
    (warning,) = await until(lambda: reloader.warnings)
    assert "has 'bacth'" in warning and "the nearest is 'batch'" in warning
    assert caplog.messages.count(warning) == 1
    tenants.write_text("[tenants.batch]")
    await until(lambda: not reloader.warnings)
