import os
import re
from pathlib import Path

import pytest

from lbproxy.fleet.sources.addresses import FileSource, Options, parse_source, read_backend_file
from lbproxy.settings import Settings, SettingsError, load_settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("LBPROXY_")]:
        monkeypatch.delenv(name)

    def load(flags=None, dotenv=None, **variables):
        if dotenv is not None:
            Path(".env").write_bytes(dotenv if isinstance(dotenv, bytes) else dotenv.encode())
        for name, value in variables.items():
            monkeypatch.setenv(f"LBPROXY_{name}", value)
        return load_settings(flags or {}, needs_backends=False)

    return load


def test_a_flag_wins_over_the_environment_and_that_over_dotenv(load):
    dotenv = (
        "LBPROXY_PORT=1\nLBPROXY_WORKERS=3\nLBPROXY_MAX_QUEUE=3\nLBPROXY_REPLICATION=3\nOTHER=x"
    )
    settings, warnings = load({"port": "7"}, dotenv, PORT="2", WORKERS="2", MAX_QUEUE="")
    assert (settings.port, settings.workers, settings.max_queue, settings.replication) == (
        7,
        2,
        3,
        3,
    )
    assert warnings == []


def test_a_typo_gets_the_nearest_name_and_kubernetes_variables_get_nothing(load):
    injected = {"SERVICE_HOST": "a", "SERVICE_PORT_HTTP": "1", "PORT_8080_TCP_ADDR": "a"}
    injected |= {"PORT": "tcp://192.0.2.1:8080", "REDIS_PORT": "tcp://192.0.2.2:6379"}
    settings, warnings = load(dotenv="LBPROXY_PORT=9", STRATEGIE="secret", **injected)
    assert settings.port == 9
    assert warnings == ["LBPROXY_STRATEGIE is not a setting; the nearest is LBPROXY_STRATEGY"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_dotenv_is_read_however_it_was_saved(load, encoding):
    text = "export LBPROXY_PORT = '9' # café\r\n\r\nlbproxy_strategy=\"PrefixHash\"\r\nnot ours\r\n"
    settings, _ = load(dotenv=text.encode(encoding))
    assert (settings.port, settings.strategy) == (9, "prefix-hash")


@pytest.mark.parametrize("line", ["LBPROXY_API_KEYS: secret", 'LBPROXY_API_KEYS="secret'])
def test_a_malformed_dotenv_line_is_named_and_not_skipped(load, line):
    with pytest.raises(
        SettingsError, match=r"^LBPROXY_API_KEYS: line 3 of .env is not NAME=value$"
    ):
        load(dotenv=f"A=1\n\n{line}\n")


def test_a_stray_byte_spoils_no_other_line_and_is_refused_in_a_value(load):
    settings, _ = load(dotenv=b"# caf\xe9\nLBPROXY_BACKENDS=a:1?model=caf\xc3\xa9")
    assert settings.backends[0].options.models == ("café",)
    with pytest.raises(SettingsError, match="TRACE_FILE: is not UTF-8"):
        load(dotenv=b"LBPROXY_TRACE_FILE=caf\xe9")


@pytest.mark.parametrize(
    "lines",
    [
        "BACKENDS=http://a:1,\n  http://b:1",
        "BACKENDS=a:1\nb:1?weight=2",
        "BACKENDS=a:1 \\\nb:1 c:1",
        "API_KEYS=one\nsk-two  # the second",
    ],
)
def test_a_list_that_runs_on_to_the_next_line_is_refused(load, lines):
    with pytest.raises(SettingsError, match=r"line 2 of \.env goes on with it"):
        load(dotenv=f"LBPROXY_{lines}\n")


def test_other_programs_lines_may_follow_a_list_and_a_repeat_gets_a_warning(load):
    others = "HF_TOKEN\nset -a\nURL=http://c:1\n"
    settings, warnings = load(dotenv=f"LBPROXY_BACKENDS=a:1\n{others}LBPROXY_BACKENDS=b:1")
    assert [*map(str, settings.backends)] == ["http://b:1"]
    assert warnings == ["LBPROXY_BACKENDS is set again on line 5 of .env, which wins"]


@pytest.mark.parametrize("name", ["API_KEYS", "ADMIN_KEY", "BACKEND_API_KEY", "API_KEYS_FILE"])
@pytest.mark.parametrize("value", ["${NOT_SET}", '"${NOT_SET:-}"', "sk-${EMPTY}"])
def test_a_secret_that_expands_to_nothing_is_refused(load, name, value):
    dotenv = f"EMPTY=\nLBPROXY_{name}={value}"
    with pytest.raises(SettingsError, match=f"^LBPROXY_{name}: "):
        load(dotenv=dotenv)
    assert load({name.lower().removesuffix("_file"): "a-flag-wins"})[1] == []


def test_a_secret_expands_and_an_empty_one_gets_a_warning(load):
    settings, warnings = load(dotenv="KEY=one\nLBPROXY_API_KEYS=a:${KEY}", ADMIN_KEY="")
    assert (settings.api_keys, settings.admin_key) == ({"one": "a"}, None)
    assert warnings == ["LBPROXY_ADMIN_KEY is empty, which counts as not set"]


@pytest.mark.parametrize(
    "text",
    [
        "chat:k#1  # the support team; and others\ntwo\t#note",
        "chat:k#1,# the support team\n  # more\ntwo,",
        '# keys\n["chat:k#1",  # the support team\n "two"]',
    ],
)
def test_a_comment_among_keys_is_a_comment(text):
    assert Settings.from_values({"api_keys": text}).api_keys == {"k#1": "chat", "two": None}


def test_secrets_come_from_files(load):
    Path("keys").write_text("# callers\nacme:one\r\ntwo\n")
    Path("admin").write_text("boss\n")
    settings, _ = load(API_KEYS_FILE="keys", ADMIN_KEY_FILE="admin")
    assert (settings.api_keys, settings.admin_key) == ({"one": "acme", "two": None}, "boss")
    assert "boss" not in repr(settings)
    Path("keys").write_text("\n")
    with pytest.raises(SettingsError, match="API_KEYS_FILE: keys is empty"):
        load()


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("mean_load_factor", ["1.25", "125", "125%", "125 %"], 1.25),
        ("queue_timeout", ["90", "90s", "1.5m", "90000ms", "90 S"], 90),
        ("max_body_size", ["64MiB", "64 mib", "64Mi", "67108864"], 64 << 20),
        ("max_body_size", ["1MB"], 1_000_000),
        ("strategy", ["LeastLoad", "least_load", "LEAST-LOAD"], "least-load"),
        ("max_backend_inflight", ["off", "0", "false"], 0),
        ("resume", ["off", "false", "False"], "off"),
        ("stream_keepalive", ["off", "false"], 0),
        ("log_level", ["WARN", "Warning"], "warning"),
        ("prefill_delay_factor", ["-1"], -1),
    ],
)
def test_spellings(name, spellings, value):
    assert {getattr(Settings.from_values({name: text}), name) for text in spellings} == {value}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("mean_load_factor", text) for text in ("0.9", "99%", "nan", "1,25")],
        *[("strategy", text) for text in ("best", "no.such:Class", "json:JSONDecoder")],
        *[("health_interval", text) for text in ("0", "-1", "soon", "inf")],
        *[("backends", text) for text in ("vllm", "ftp://a", "a:99999", "a:1?weight=0", '["a:1"')],
        *[("backends", text) for text in ("a:1?wieght=2", "k8s://ns:80", "a:1?ranks=1.5")],
        ("backends", "http://user:secret@a:1"),
        *[("api_keys", text) for text in ("a:secret,b:secret", "a:secret;b:two", "secret;two")],
        *[("api_keys", f"a:secret{note} the team") for note in ("#", " //", " --", " ;")],
        *[("api_keys", text) for text in ("chat = secret", "chat:$CHAT_KEY", "# secret")],
        *[("admin_key", text) for text in ("${KEY}", "$(KEY)")],
        *[(name, "10.000") for name in ("max_queue", "prefill_budget", "max_body_size")],
        ("admin_key", "secret key"),
        ("redis_url", "secret@host"),
        ("max_body_size", "2GiB"),
        ("tenants_file", "missing.toml"),
        ("backend_ca_file", __file__),
        ("tls_cert_file", __file__),
        ("extra_routes", "sleep"),
    ],
)
def test_a_bad_value_is_one_line_that_names_its_variable_and_no_secret(name, text):
    with pytest.raises(SettingsError) as raised:
        Settings.from_values({name: text})
    (fault,) = raised.value.faults
    assert f"LBPROXY_{name.upper()}" in fault
    assert "secret" not in fault
    assert "\n" not in fault


@pytest.mark.parametrize(
    "text",
    [
        "[::1]:8000,https://B.test/x",
        " http://[0:0::1]:8000/v1/ \n https://b.test:443/x/v1, [::1]:8000/ ,",
        "[::1]:8000;https://b.test/x;",
        '["[::1]:8000", "https://b.test/x/"]',
    ],
)
def test_spellings_of_one_backend_list(text):
    backends = Settings.from_values({"backends": text}).backends
    assert [*map(str, backends)] == ["http://[::1]:8000", "https://b.test/x"]


def test_a_sources_options_are_its_backends_defaults(tmp_path):
    (tmp_path / "a b").write_text("a:1\nb:1?weight=3&model=n\n")
    source = parse_source(f"file://{tmp_path}/a%20b?weight=2&model=m")
    options = [target.options for target in read_backend_file(source)]
    assert options == [Options(2, None, ("m",)), Options(3, None, ("m", "n"))]


def test_a_bad_line_in_a_backend_file_is_named(tmp_path):
    (tmp_path / "list").write_text("a:1\n\nfile:///etc\n")
    with pytest.raises(ValueError, match="line 3"):
        read_backend_file(FileSource(tmp_path / "list", Options()))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("version = 2", "reads only version = 1"),
        ("[tenants.a]\nwieght = 2", "tenants.a: 'wieght' is none of weight, best_priority"),
        ("[tenant.a]", "FILE: 'tenant' is none of version, tenants"),
        ("[tenants.a]\ntokens_per_minute = 200.000", "thousands separator"),
        ("[tenants.a]\nrequests_per_minute = 0", "greater than 0"),
        ('[tenants.a]\nmodels = "llama"', "tenants.a.models: should be a valid list"),
        ("[tenants.a]\nweight = 0", "tenants.a.weight"),
        ("[tenants.a]\nweight = 1,5", "line 2"),
    ],
)
def test_a_bad_tenants_file_is_refused_with_its_cause(tmp_path, text, fault):
    (tmp_path / "tenants").write_text(text)
    with pytest.raises(SettingsError, match=fault):
        Settings.from_values({"tenants_file": tmp_path / "tenants"})


@pytest.mark.parametrize("number", ["{}", '"{}"'])
def test_a_version_1_tenants_file_is_read(tmp_path, number):
    lines = ("version = 1", "[tenants.a]", "weight = 2.5", "best_priority = -3", "[tenants.b]")
    text = re.sub(r"(?<== )(\S+)", lambda match: number.format(match[1]), "\n".join(lines))
    (tmp_path / "tenants").write_text(text)
    tenants = Settings.from_values({"tenants_file": tmp_path / "tenants"}).tenants_file
    assert {n: (t.weight, t.best_priority) for n, t in tenants.items()} == {
        "a": (2.5, -3),
        "b": (1, 0),
    }


def aliases(tmp_path, text):
    (tmp_path / "models").write_text(f"version = 1\n[aliases]\n{text}")
    return Settings.from_values({"models_file": tmp_path / "models"}).models_file


def test_a_models_file_gives_shares_of_real_models(tmp_path):
    text = 'a = { a = 3, "b/1.5" = 1, c = 0 }\nd = "a"\ne = { d = "50%", f = 50.0 }'
    canary = {"a": 0.75, "b/1.5": 0.25, "c": 0}
    halved = {"a": 0.375, "b/1.5": 0.125, "c": 0, "f": 0.5}
    assert aliases(tmp_path, text) == {"a": canary, "d": canary, "e": halved}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('gpt-3.5 = "a"', "aliases.gpt-3: .* a name with a dot needs quotes"),
        ("a = { llama-3.1 = 95, b = 5 }", "aliases.a: .* a name with a dot needs quotes"),
        ("a = { b = -5 }", "a share is a number, 0 or more"),
        ("a = { b = 0 }", "no share is above 0"),
        ('a = ["b"]', 'expected "model" or'),
        ('a = "b "', "stray space"),
        ('"a-*" = "b-*"', "a target cannot end in"),
        ('a = "b"\nb = "a"', "in a circle"),
        ("[alias]", "'alias' is none of version, aliases"),
    ],
)
def test_a_bad_models_file_is_refused_with_its_cause(tmp_path, text, fault):
    with pytest.raises(SettingsError, match=fault):
        aliases(tmp_path, text)
