"""A real Prometheus scrapes the demo with the shipped configuration."""

import contextlib
import json
import re
import shutil

import aiohttp
import pytest
import yaml

from tests.services.programs import ROOT, free_ports, run, running
from tests.support.lab import chat, until

pytestmark = pytest.mark.services

CONFIG = ROOT / "config/prometheus"
ALERTS = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]


def test_promtool_accepts_the_configuration_and_its_alerts():
    assert f"{len(ALERTS)} rules found" in run(
        "promtool", "check", "config", CONFIG / "prometheus.yml"
    )


def test_each_alert_fires_on_its_fault_alone():
    cases = ROOT / "tests/services/alert_cases.yml"
    run("promtool", "test", "rules", cases)
    for alert in ALERTS:
        assert f'alertname="{alert["alert"]}"' in cases.read_text()


async def test_every_query_for_grafana_and_for_billing_returns_data(lab, tmp_path):
    demo = await lab.process([], command=["demo"], health_interval=0.2)
    assert (await demo.post(chat(model="absent"))).status == 404
    await demo.post({"clock": True}, "/admin/demo")
    await until(lambda: demo.metric("changed_tokens_total"))
    page = (await demo.get("/metrics")).body.decode()
    run("promtool", "check", "metrics", input=page)

    config = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{demo.port}"]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(CONFIG / "alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    panels = json.loads((ROOT / "config/grafana/dashboards/lbproxy.json").read_text())["panels"]
    without_data = {target["expr"] for panel in panels for target in panel["targets"]}
    for page in ("tenants.md", "aliases.md"):
        (block,) = re.findall(r"(?s)```promql\n(.*?)```", (ROOT / "docs" / page).read_text())
        without_data.update(block.split("\n\n"))
    assert len(without_data) >= len(panels) > 0

    async def all_have_data():
        assert_alive()
        for expression in list(without_data):
            query = {"query": re.sub(r"\$__(rate_interval|range)", "1m", expression)}
            with contextlib.suppress(aiohttp.ClientError):  # It is still starting.
                async with lab.http.get(
                    f"http://{address}/api/v1/query",
                    params=query,
                    headers={"Accept-Encoding": "identity"},
                ) as response:
                    series = (await response.json()).get("data", {}).get("result", [])
                if any(each["value"][1] != "NaN" for each in series):
                    without_data.remove(expression)
        return not without_data

    with (
        running(tmp_path, "prometheus", *flags, f"--web.listen-address={address}") as assert_alive,
        contextlib.suppress(TimeoutError),
    ):
        await until(all_have_data)
    assert not without_data
