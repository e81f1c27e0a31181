"""The files that operators copy or read stay in step with the code."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from lbproxy.settings import Settings, load_settings
from tests.services.programs import ROOT, run
from tests.support.lab import clean_environment


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", clean_environment())
    monkeypatch.chdir(tmp_path)


def test_the_env_file_loads_as_it_is(in_empty_folder):
    shutil.copy(ROOT / "config/.env", ".env")
    settings, warnings = load_settings({})
    assert (len(settings.backends), warnings) == (2, [])


def test_every_commented_setting_loads(in_empty_folder):
    Path("config").symlink_to(ROOT / "config")
    lines = re.findall(r"(?m)^#(LBPROXY_(\w+)=.*)", (ROOT / "config/.env").read_text())
    assert lines and {name.lower() for _, name in lines} <= Settings.model_fields.keys()
    Path(".env").write_text("\n".join(line for line, name in lines if "TLS" not in name))
    settings, warnings = load_settings({})
    assert all("LBPROXY_BACKENDS is set again" in warning for warning in warnings)
    assert settings.tenants_file.keys() == {*settings.api_keys.values(), "default"}


async def test_the_docs_and_the_alerts_name_the_real_metrics(lab):
    proxy = await lab.proxy([await lab.backend()])
    page = (await proxy.get("/metrics")).body.decode()
    kinds = dict(re.findall(r"# TYPE (lbproxy_\w+) (\w+)", page))
    kinds["lbproxy_peers"] = "gauge"  # Only with Redis.
    docs = (ROOT / "docs/monitoring.md").read_text()
    assert dict(re.findall(r"(?m)^\| `(lbproxy_\w+)` \| (\w+)", docs)) == kinds
    alerts = (ROOT / "config/prometheus/alerts.yml").read_text()
    assert {*re.findall(r"(lbproxy_\w+?)(?:_bucket|_count)?\b", alerts)} <= {*kinds}


def compose(folder, *profiles):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    flags = [f"--profile={profile}" for profile in profiles]
    return json.loads(run("docker-compose", *flags, "config", "--format=json", cwd=folder))


@pytest.mark.services
@pytest.mark.parametrize(
    ("profiles", "added"),
    [((), ()), (["gpu"], ["vllm-0", "vllm-1"]), (["monitoring"], ["prometheus", "grafana"])],
)
def test_compose_accepts_each_profile(tmp_path, profiles, added):
    assert compose(tmp_path, *profiles)["services"].keys() == {"lbproxy", "simulated", *added}


@pytest.mark.services
def test_the_compose_services_fit_together(tmp_path, in_empty_folder):
    shutil.copy(ROOT / "config/.env", tmp_path)
    services = compose(tmp_path, "gpu", "monitoring")["services"]
    given = services["lbproxy"]["environment"]
    settings, _ = load_settings({name.removeprefix("LBPROXY_"): v for name, v in given.items()})
    (source,) = settings.backends
    for name in ("simulated", "vllm-0", "vllm-1"):
        assert source.endpoint.host in services[name]["networks"]["default"]["aliases"]
    assert services["simulated"]["command"][-1] == str(source.endpoint.port)

    scrape = yaml.safe_load((ROOT / "config/prometheus/prometheus.yml").read_text())
    (job,) = scrape["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"lbproxy:{settings.metrics_port}"]}]
    for service in services.values():
        for mount in (each for each in service.get("volumes", ()) if each["type"] == "bind"):
            assert (ROOT / Path(mount["source"]).relative_to(tmp_path)).is_dir()
