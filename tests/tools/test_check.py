import re

from tests.support.backend import FIXTURES

METRICS = (FIXTURES / "metrics.txt").read_text()


async def test_a_sound_fleet_gets_a_table_and_no_advice(lab, lbproxy):
    backend = await lab.backend()
    backend.metrics = METRICS
    run = await lbproxy("check", "--backends", backend.url)
    assert run.code == 0
    assert run.stdout.splitlines()[1].split() == [backend.url, "up", "1", "on", "23,296", "m"]
    assert "\n- " not in run.stdout


async def test_each_kind_of_trouble_gets_advice(lab, lbproxy, tmp_path):
    (tmp_path / "tenants").write_text("[tenants.chat]\n[tenants.caht]\n[tenants.default]")
    (tmp_path / "empty").touch()
    uncached, locked, odd = (
        await lab.backend(),
        await lab.backend(),
        await lab.backend(models=["n"]),
    )
    dead = await lab.backend(started=False)
    uncached.metrics = METRICS.replace('prefix_caching="True"', 'prefix_caching="False"')
    locked.key = "right"
    run = await lbproxy(
        *("check", "--backends", uncached.url, locked.url, odd.url, dead.url, "file://missing"),
        *("file://empty", "--tenants-file", "tenants", "--api-keys", "chat:one"),
        *("--redis-url", f"redis://127.0.0.1:{dead.port}"),
        *("--backend-api-key", "wrong", "--max-backend-inflight", "1", "--max-queue", "0"),
    )
    assert run.code == 0
    for advice in (
        f"{uncached.url}: prefix caching is off",
        f"{locked.url}: it refuses the key",
        f"{dead.url} +down",
        "file://missing: cannot be read",
        "only 1 of 2 backends serve n",
        "MAX_QUEUE is 0",
        "file://empty: lists no backend",
        "Redis cannot be used",
    ):
        assert re.search(advice, run.stdout), advice
    assert re.findall(r"tenants file has '(\w+)'", run.stdout) == ["caht"]


async def test_an_embedding_model_needs_no_cache_but_names_must_exist(lab, lbproxy, tmp_path):
    (tmp_path / "tenants").write_text('[tenants.default]\nmodels = ["m", "prod", "prdo", "gpt-5"]')
    (tmp_path / "models").write_text('[aliases]\n"gpt-*" = "m"\nprod = {m = 9, typo = 1, old = 0}')
    backend = await lab.backend(behave=lambda r: r.reply(405 if "embed" in r.target else 404))
    backend.metrics = METRICS.replace('prefix_caching="True"', 'prefix_caching="False"')
    files = ("--tenants-file", "tenants", "--models-file", "models")
    run = await lbproxy("check", "--backends", backend.url, *files)
    assert re.findall(r"(?m)^- .*", run.stdout) == [
        "- The alias 'prod' leads to 'typo', which no backend serves.",
        "- The tenant 'default' may use 'prdo', which is no model and no alias.",
    ]


async def test_a_backend_without_a_tool_parser_is_named(lab, lbproxy):
    def refuse(message):  # As vLLM 0.32.0 words it.
        return lambda request: request.reply(400, {"error": {"message": message, "code": 400}})

    needs = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    lacking = await lab.backend(behave=refuse(needs))
    having = await lab.backend(behave=refuse("max_tokens=2147483647 cannot be greater than"))
    run = await lbproxy("check", "--backends", lacking.url, having.url)
    assert (run.code, re.findall(r"(\S+): it has no tool parser", run.stdout)) == (0, [lacking.url])
    assert lacking.requests[0].json["tool_choice"] == "auto"


async def test_no_usable_backend_exits_1_and_bad_settings_2(lab, lbproxy):
    dead = await lab.backend(started=False)
    assert (await lbproxy("check", LBPROXY_BACKENDS=dead.url)).code == 1
    assert (await lbproxy("check", LBPROXY_BACKENDS="ftp://x")).code == 2


async def test_serving_does_not_load_the_simulator(lbproxy):
    loaded = (await lbproxy("serve", "--help", PYTHONPROFILEIMPORTTIME="1")).stderr
    assert "lbproxy.app" in loaded
    assert "lbproxy.tools.simulate" not in loaded
