"""Renders the chart, and sets up a pod's variables and files as a kubelet would."""

import base64
import json

import trustme
import yaml

from lbproxy.settings import load_settings
from tests.services.programs import ROOT, run

CHART = ROOT / "config/helm"
EVERYTHING = {
    "settings": {"MAX_QUEUE": 2_000_000, "hide_placement": False, "CORS_ORIGINS": ["a", "b"]},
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


def by_name(manifests):
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


def pod_of(manifests, name="lbproxy"):
    return by_name(manifests)["Deployment", name]["spec"]["template"]


def secrets_of(manifests, own):
    """The entries of the chart's Secrets, and of the operator's `own`."""
    made = {
        name: {key: base64.b64decode(value).decode() for key, value in each["data"].items()}
        for (kind, name), each in by_name(manifests).items()
        if kind == "Secret"
    }
    return made | {"lbproxy": own}


def variables_of(container, secrets):
    """Raises KeyError where a kubelet would refuse to start it."""
    variables = {}
    for source in container.get("envFrom", ()):
        assert not source["secretRef"].get("optional")
        variables |= secrets[source["secretRef"]["name"]]
    for each in container["env"]:
        entry = each.get("valueFrom", {}).get("secretKeyRef")
        value = secrets[entry["name"]][entry["key"]] if entry else each.get("value", "")
        variables[each["name"]] = value
    return variables


def settings_in_pod(manifests, folder, monkeypatch, namespace="inference", **more_secrets):
    pod = pod_of(manifests)["spec"]
    identity = trustme.CA().issue_cert("lbproxy")
    own = {f"LBPROXY_{name}": value for name, value in (SECRET | more_secrets).items()}
    stores = {
        ("secret", "lbproxy"): own,
        ("secret", "certificate"): {
            "tls.crt": identity.cert_chain_pems[0].bytes().decode(),
            "tls.key": identity.private_key_pem.bytes().decode(),
        },
        ("configMap", "lbproxy"): by_name(manifests).get(("ConfigMap", "lbproxy"), {}).get("data"),
    }
    for source in pod["volumes"][0]["projected"]["sources"]:
        ((kind, reference),) = source.items()
        assert not reference.get("optional")  # Without its keys, the proxy must not start.
        store = stores[kind, reference["name"]]
        for item in reference.get("items") or [{"key": key, "path": key} for key in store]:
            (folder / item["path"]).write_text(store[item["key"]])
    (container,) = pod["containers"]
    (mount,) = container["volumeMounts"]
    for name, value in variables_of(container, secrets_of(manifests, own)).items():
        value = value.replace("$(POD_NAMESPACE)", namespace)
        monkeypatch.setenv(name, value.replace(mount["mountPath"], str(folder)))
    monkeypatch.chdir(folder)
    settings, warnings = load_settings({})
    assert not warnings
    assert (settings.api_keys, settings.admin_key) == ({"one": "chat"}, "boss")
    assert (settings.backend_api_key, settings.workers) == ("key", 3)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"http": settings.port, "metrics": settings.metrics_port}
    scheme = container["readinessProbe"]["httpGet"]["scheme"]
    assert scheme == ("HTTPS" if settings.tls_cert_file else "HTTP")
    return settings
