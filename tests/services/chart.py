"""Renders the chart, and sets up a pod's variables and files as a kubelet would."""

import json

import trustme
import yaml

from lbproxy.settings import load_settings
from tests.services.programs import ROOT, run

CHART = ROOT / "config/helm"
EVERYTHING = {
    "settings": {"MAX_QUEUE": 2_000_000, "hide_placement": True, "CORS_ORIGINS": ["a", "b"]},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "proxy"}],
    "tenants": (ROOT / "config/tenants.toml").read_text(),
    "models": (ROOT / "config/models.toml").read_text(),
    "tlsSecret": "certificate",
    "drainSeconds": 600,
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "serviceMonitor": {"enabled": True},
    "autoscaling": {"enabled": True},
}
SECRET = {"API_KEYS": "chat:one", "ADMIN_KEY": "boss", "BACKEND_API_KEY": "key", "WORKERS": "3"}


def render(values):
    text = run("helm", "template", "lbproxy", CHART, "--values=-", input=json.dumps(values))
    return [document for document in yaml.safe_load_all(text) if document]


def settings_in_pod(manifests, folder, monkeypatch, namespace="inference"):
    by_kind = {manifest["kind"]: manifest for manifest in manifests}
    pod = by_kind["Deployment"]["spec"]["template"]["spec"]
    identity = trustme.CA().issue_cert("lbproxy")
    stores = {
        ("secret", "lbproxy"): {f"LBPROXY_{name}": value for name, value in SECRET.items()},
        ("secret", "certificate"): {
            "tls.crt": identity.cert_chain_pems[0].bytes().decode(),
            "tls.key": identity.private_key_pem.bytes().decode(),
        },
        ("configMap", "lbproxy"): by_kind.get("ConfigMap", {}).get("data"),
    }
    for source in pod["volumes"][0]["projected"]["sources"]:
        ((kind, reference),) = source.items()
        assert not reference.get("optional")  # Without its keys, the proxy must not start.
        store = stores[kind, reference["name"]]
        for item in reference.get("items") or [{"key": key, "path": key} for key in store]:
            (folder / item["path"]).write_text(store[item["key"]])
    (container,) = pod["containers"]
    (mount,) = container["volumeMounts"]
    assert container["envFrom"] == [{"secretRef": {"name": "lbproxy"}}]  # Not optional either.
    own = {variable["name"]: variable.get("value", "") for variable in container["env"]}
    for name, value in (stores["secret", "lbproxy"] | own).items():
        value = value.replace("$(POD_NAMESPACE)", namespace)
        monkeypatch.setenv(name, value.replace(mount["mountPath"], str(folder)))
    monkeypatch.chdir(folder)
    settings, warnings = load_settings({})
    assert not warnings
    assert (settings.api_keys, settings.admin_key) == ({"one": "chat"}, "boss")
    assert (settings.backend_api_key, settings.workers) == ("key", 3)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout
    scheme = container["readinessProbe"]["httpGet"]["scheme"]
    assert scheme == ("HTTPS" if settings.tls_cert_file else "HTTP")
    return settings
