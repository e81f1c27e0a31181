import json

import pytest
import yaml

from lbproxy import __version__
from tests.services.chart import CHART, EVERYTHING, render, settings_in_pod
from tests.services.programs import ROOT, run

pytestmark = pytest.mark.services


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_passes_helm_lint(values):
    assert "0 chart(s) failed" in run(
        "helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(values)
    )


def test_the_plain_manifests_are_the_charts(tmp_path):
    def documents(folder):
        found = (each for path in folder.iterdir() for each in yaml.safe_load_all(path.read_text()))
        return {document["kind"]: document for document in found}

    run("sh", ROOT / "config/make_manifests.sh", tmp_path)
    plain = documents(ROOT / "config/kubernetes")
    assert plain == documents(tmp_path) == {each["kind"]: each for each in render({})}
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_its_values_reach_the_proxy(tmp_path, monkeypatch):
    settings = settings_in_pod(render(EVERYTHING), tmp_path, monkeypatch)
    assert (settings.max_queue, settings.drain_timeout) == (2_000_000, 600)
    assert (settings.hide_placement, settings.cors_origins) == (True, ("a", "b"))
    assert settings.tenants_file["batch"].tokens_per_minute == 2_000_000
    assert settings.models_file["gpt-4o"] == {"llama-v1": 1}
    assert settings.server_tls()
    assert {"api_keys_file", "admin_key_file"} <= settings.files.keys()


def test_a_changed_file_restarts_no_pod():
    before, after = (render(EVERYTHING | {"models": text}) for text in ("# One", "# Two"))
    assert [one["kind"] for one, two in zip(before, after, strict=True) if one != two] == [
        "ConfigMap"
    ]


def test_the_autoscaler_follows_requests_and_the_working_set(tmp_path):
    (scaler,) = (each for each in render(EVERYTHING) if each["kind"] == "ScaledObject")
    series = {
        'lbproxy_queue_depth{namespace="default"}': "5 5",
        'lbproxy_queue_depth{namespace="elsewhere"}': "100 100",
        'lbproxy_backend_inflight{namespace="default"}': "_ 7",
        'lbproxy_cache_waiting{namespace="default"}': "_ 3",
        'lbproxy_working_set_ratio{namespace="default",pod="a"}': "_ 1.5",
        'lbproxy_working_set_ratio{namespace="default",pod="b"}': "_ 1.25",
    }
    requests, ratio = (trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"])
    expected = (requests, "0m", 5), (requests, "1m", 15), (ratio, "0m", 0), (ratio, "1m", 1.5)
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": at, "exp_samples": [{"labels": "{}", "value": value}]}
            for query, at, value in expected
        ],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "case.yml")
