import json
import re
import subprocess
from urllib.parse import urlsplit

import pytest
import yaml

from lbproxy import __version__
from lbproxy.settings.schema import SECRETS, Settings
from lbproxy.tools.check.findings import try_redis
from tests.services.chart import (
    CHART,
    EVERYTHING,
    by_name,
    pod_of,
    render,
    secrets_of,
    settings_in_pod,
    variables_of,
)
from tests.services.programs import ROOT, free_ports, run, running

pytestmark = pytest.mark.services

OWN_PASSWORD = {"valkey": {"generatePassword": False}}


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_passes_helm_lint(values):
    assert "0 chart(s) failed" in run(
        "helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(values)
    )


def test_the_plain_manifests_are_the_charts(tmp_path):
    def documents(folder):
        found = (each for path in folder.iterdir() for each in yaml.safe_load_all(path.read_text()))
        return by_name(found)

    run("sh", ROOT / "config/make_manifests.sh", tmp_path)
    plain = documents(ROOT / "config/kubernetes")
    assert plain == documents(tmp_path) == by_name(render(OWN_PASSWORD))
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_its_values_reach_the_proxy(tmp_path, monkeypatch):
    settings = settings_in_pod(render(EVERYTHING), tmp_path, monkeypatch)
    assert (settings.max_queue, settings.drain_timeout) == (2_000_000, 600)
    assert (settings.hide_placement, settings.cors_origins) == (False, ("a", "b"))
    assert settings.tenants_file["batch"].tokens_per_minute == 2_000_000
    assert settings.models_file["gpt-4o"] == {"llama-v1": 1}
    assert settings.server_tls()
    assert {"api_keys_file", "admin_key_file"} <= settings.files.keys()


def test_a_changed_file_restarts_no_pod():
    before, after = (
        render(EVERYTHING | OWN_PASSWORD | {"models": text}) for text in ("# One", "# Two")
    )
    assert [one["kind"] for one, two in zip(before, after, strict=True) if one != two] == [
        "ConfigMap"
    ]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicaCount": 3, "image": {"repository": "lbproxy"}}, "replicaCount"),
        ({"autoscaling": {"enable": True}}, "enable"),
        ({"settings": {"MAX_QUEU": 5}}, "MAX_QUEU"),
        ({"settings": {"drain_timeout": 5}}, "drainSeconds"),
        ({"resources": {"limit": {"memory": "1Gi"}}}, "limit"),
        ({"tenants": {"chat": {"weight": 2}}}, "tenants"),
        ({"valkey": {"enabled": "false"}}, "enabled"),
    ],
)
def test_a_value_that_it_would_ignore_is_refused_by_name(values, named):
    command = ["helm", "template", "lbproxy", CHART, "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert (done.returncode, named in done.stderr) == (1, True)


def test_the_schema_names_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    (pattern,) = schema["properties"]["settings"]["patternProperties"]
    names = {*Settings.model_fields, *(f"{name}_file" for name in SECRETS)}
    assert set(re.findall(r"\w+", pattern.lower().rpartition("(")[2])) == names


@pytest.mark.parametrize("spelling", ["LOG_FORMAT", "log_format", "LBPROXY_LOG_FORMAT"])
def test_any_spelling_of_a_setting_overrides_the_charts_default(tmp_path, monkeypatch, spelling):
    manifests = render({"settings": {spelling: "text"}})
    assert settings_in_pod(manifests, tmp_path, monkeypatch).log_format == "text"


def test_off_in_a_values_file_reaches_the_proxy_as_off(tmp_path, monkeypatch):
    manifests = render(yaml.safe_load("settings: {RESUME: off}"))
    assert settings_in_pod(manifests, tmp_path, monkeypatch).resume == "off"


@pytest.mark.parametrize(
    "values",
    [
        {"replicas": 1},
        {"valkey": {"enabled": False}},
        {"settings": {"redis_url": "redis://mine"}},
        {"env": [{"name": "LBPROXY_REDIS_URL", "value": "redis://mine"}]},
        {"secret": {"files": ["LBPROXY_REDIS_URL"]}},
    ],
)
def test_it_runs_no_valkey_for_one_replica_or_beside_a_given_redis(values):
    assert "valkey" not in json.dumps(render(values)).lower()


def test_a_redis_in_the_operators_secret_wins(tmp_path, monkeypatch):
    settings = settings_in_pod(render({}), tmp_path, monkeypatch, REDIS_URL="redis://mine")
    assert settings.redis_url == "redis://mine"


def test_only_the_proxies_may_connect_to_valkey_and_no_two_installs_share_a_password():
    manifests, again = render({}), render({})
    policy = by_name(manifests)["NetworkPolicy", "lbproxy-valkey"]["spec"]
    valkey, proxy = (pod_of(manifests, name)["metadata"] for name in ("lbproxy-valkey", "lbproxy"))
    assert policy["podSelector"] == {"matchLabels": valkey["labels"]}
    assert [rule["from"] for rule in policy["ingress"]] == [
        [{"podSelector": {"matchLabels": proxy["labels"]}}]
    ]
    assert valkey["annotations"].items() <= proxy["annotations"].items()
    assert secrets_of(manifests, {}) != secrets_of(again, {})


async def test_by_default_its_replicas_find_each_other_through_its_valkey(lab, tmp_path):
    manifests, (port,) = render({}), free_ports(1)
    secrets = secrets_of(manifests, {})
    (valkey,) = pod_of(manifests, "lbproxy-valkey")["spec"]["containers"]
    (proxy,) = pod_of(manifests)["spec"]["containers"]
    url = variables_of(proxy, secrets)["LBPROXY_REDIS_URL"]
    address = urlsplit(url)
    (served,) = by_name(manifests)["Service", address.hostname]["spec"]["ports"]
    assert address.port == served["port"] == valkey["ports"][0]["containerPort"]
    url = url.replace(f"{address.hostname}:{address.port}", f"127.0.0.1:{port}")
    password = variables_of(valkey, secrets)["VALKEY_PASSWORD"]
    arguments = [each.replace("$(VALKEY_PASSWORD)", password) for each in valkey["args"]]
    # Redis takes the same arguments, and the later --port wins.
    with running(tmp_path, "redis-server", *arguments, "--bind", "127.0.0.1", "--port", str(port)):
        backend = await lab.backend()
        for replica in [await lab.proxy([backend], redis_url=url) for _ in range(2)]:
            await replica.reaches("peers", 1)
        assert "cannot be used" in await try_redis(f"redis://127.0.0.1:{port}")


def test_the_autoscaler_follows_its_own_releases_requests_and_the_working_set(tmp_path):
    (scaler,) = (each for each in render(EVERYTHING) if each["kind"] == "ScaledObject")
    one, two = "lbproxy-5d78c9869d-x2k4p", "lbproxy-66b6c48dd-q9z7w"
    other_release = "lbproxy-big-7c9f5b6d44-m4n8r"
    series = {
        ("queue_depth", "default", one): "5 5",
        ("queue_depth", "elsewhere", one): "100 100",
        ("queue_depth", "default", other_release): "100 100",
        ("backend_inflight", "default", two): "_ 7",
        ("backend_inflight", "default", other_release): "100 100",
        ("cache_waiting", "default", one): "_ 3",
        ("cache_waiting", "default", other_release): "100 100",
        ("working_set_ratio", "default", one): "_ 1.5",
        ("working_set_ratio", "default", two): "_ 1.25",
        ("working_set_ratio", "default", other_release): "100 100",
    }
    requests, ratio = (trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"])
    expected = (requests, "0m", 5), (requests, "1m", 15), (ratio, "0m", 0), (ratio, "1m", 1.5)
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f'lbproxy_{name}{{namespace="{namespace}",pod="{pod}"}}', "values": values}
            for (name, namespace, pod), values in series.items()
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": at, "exp_samples": [{"labels": "{}", "value": value}]}
            for query, at, value in expected
        ],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "case.yml")
