"""The watch and the manifests against a real kube-apiserver and etcd.

The watch runs alone, as the manifests' service account, so no address here is ever dialled. There
are no controllers: the tests write slices and pods' statuses themselves.
"""

import asyncio
import contextlib
import json
import os
import re
import secrets
import shutil
import ssl
from http.client import HTTPSConnection

import pytest
import trustme
import yaml

from lbproxy.fleet.sources import kubernetes
from lbproxy.fleet.sources.addresses import parse_source
from tests.services.chart import CHART, EVERYTHING, pod_of, render, settings_in_pod
from tests.services.programs import ROOT, free_ports, run, running
from tests.support.lab import PATIENCE, until

pytestmark = pytest.mark.services

MANIFESTS = [
    document
    for path in sorted((ROOT / "config/kubernetes").iterdir())
    for document in yaml.safe_load_all(path.read_text())
]
SLICES, PODS = ("discovery.k8s.io/v1", "endpointslices"), ("v1", "pods")


class Cluster:
    def __init__(self, folder, port, etcd):
        self.folder, self.port, self.etcd = folder, port, etcd
        self.admin_token = secrets.token_hex()

    def call(self, method, path, body=None, token=None):
        tls = ssl.create_default_context(cafile=self.folder / "ca.crt")
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self.admin_token}", "Content-Type": kind}
        with contextlib.closing(HTTPSConnection("127.0.0.1", self.port, context=tls)) as link:
            link.request(method, path, body and json.dumps(body), headers)
            response = link.getresponse()
            return response, response.read()

    def must(self, method, path, body=None):
        response, content = self.call(method, path, body)
        assert response.status < 300, content
        assert not response.getheader("Warning")
        return json.loads(content)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    port, *etcd_ports = free_ports(3)
    etcd, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    cluster, identity = Cluster(folder, port, etcd), authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    identity.cert_chain_pems[0].write_to_path(folder / "server.crt")
    identity.private_key_pem.write_to_path(folder / "server.key")
    (folder / "tokens.csv").write_text(f"{cluster.admin_token},admin,1,system:masters\n")
    etcd_flags = f"""
        --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peers}
        --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}
    """
    # Without its watch cache, the server answers 410 as soon as etcd is compacted.
    server_flags = f"""
        --etcd-servers={etcd} --watch-cache=false --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --tls-cert-file=server.crt --tls-private-key-file=server.key
        --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-account-key-file=server.key --service-account-signing-key-file=server.key
        --service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=192.0.2.128/25
    """
    with (
        running(folder, "etcd", *etcd_flags.split()) as assert_etcd_alive,
        running(folder, "kube-apiserver", *server_flags.split()) as assert_server_alive,
    ):

        async def is_ready():
            assert_etcd_alive()
            assert_server_alive()
            await asyncio.sleep(0.2)  # Handshakes would slow its start.
            with contextlib.suppress(OSError):
                return cluster.call("GET", "/readyz")[0].status == 200

        asyncio.run(until(is_ready))
        yield cluster


class Namespace:
    """Holds the manifests, under the strictest Pod Security level."""

    def __init__(self, cluster, manifests=MANIFESTS):
        self.cluster, self.name = cluster, f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        cluster.must("POST", "/api/v1/namespaces", {"metadata": metadata})
        for manifest in manifests:
            plural = f"{manifest['kind'].lower()}s".replace("policys", "policies")
            path = self.path(manifest["apiVersion"], plural)
            cluster.must("POST", f"{path}?fieldValidation=Strict", manifest)

    def path(self, version, plural, *rest):
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        return "/".join([root, "namespaces", self.name, plural, *rest])

    def token(self):
        path = self.path("v1", "serviceaccounts", "lbproxy", "token")
        return self.cluster.must("POST", path, {"spec": {}})["status"]["token"]

    def may(self, verb, resource, group="", namespace=None):
        asked = {"verb": verb, "resource": resource, "group": group}
        asked["namespace"] = self.name if namespace is None else namespace
        spec = {"user": f"system:serviceaccount:{self.name}:lbproxy", "resourceAttributes": asked}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.cluster.must("POST", path, {"spec": spec})["status"]["allowed"]

    def add_slice(self, name, endpoints, service="vllm"):
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": service}}
        body = {"metadata": metadata, "addressType": "IPv4", "endpoints": as_endpoints(endpoints)}
        body["ports"] = [{"name": "http", "port": 8000}] if endpoints else None
        self.cluster.must("POST", self.path(*SLICES), body)

    def add_pod(self, number, app="vllm", ready="True"):
        spec = pod_template()["spec"] | {"nodeName": "node"}  # Only a scheduled pod lingers.
        spec["containers"] = [spec["containers"][0] | {"ports": [PORT]}]
        metadata = {"name": f"pod-{number}", "labels": {"app": app}}
        self.cluster.must("POST", self.path(*PODS), {"metadata": metadata, "spec": spec})
        self.set_ready(number, ready)

    def set_ready(self, number, ready):
        status = {"podIP": f"192.0.2.{number}", "conditions": [{"type": "Ready", "status": ready}]}
        self.cluster.must("PATCH", self.path(*PODS, f"pod-{number}", "status"), {"status": status})


PORT = {"name": "http", "containerPort": 8000}


def pod_template():
    return pod_of(MANIFESTS)


def as_endpoints(conditions):
    return [{"addresses": [f"192.0.2.{n}"], "conditions": c} for n, c in conditions.items()]


@pytest.fixture
async def namespace(cluster, tmp_path, monkeypatch):
    namespace = Namespace(cluster)
    shutil.copy(cluster.folder / "ca.crt", tmp_path)
    (tmp_path / "token").write_text(namespace.token())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setenv("KUBERNETES_SERVICE_ACCOUNT_DIR", str(tmp_path))
    await until(lambda: namespace.may("watch", "pods"))
    return namespace


def watching(source):
    return contextlib.aclosing(kubernetes.watch_kubernetes(parse_source(source)))


async def becomes(watch, *numbers):
    expected, seen = {f"http://192.0.2.{number}:8000" for number in numbers}, None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE / 2):  # Before the watch would end by itself.
            while seen != expected:
                seen = set(map(str, await anext(watch)))
    assert seen == expected


async def test_the_role_allows_nothing_more(namespace):
    assert not namespace.may("list", "secrets")
    for group, resource in [("", "pods"), ("discovery.k8s.io", "endpointslices")]:
        verbs = ("list", "watch", "get", "create", "patch", "update", "delete")
        assert [verb for verb in verbs if namespace.may(verb, resource, group)] == ["list", "watch"]
        assert not namespace.may("list", resource, group, namespace="default")
    async with watching("k8s://default/vllm:http") as watch:
        with pytest.raises(OSError, match=r"403.*cannot list"):
            await anext(watch)


async def test_the_split_example_is_accepted_and_its_selector_gives_the_role(namespace):
    page = (ROOT / "docs/split.md").read_text()
    deployment = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    path = "/apis/apps/v1/namespaces/default/deployments?fieldValidation=Strict&dryRun=All"
    namespace.cluster.must("POST", path, deployment)
    for number in (1, 2):
        namespace.add_pod(number)
    labels = deployment["spec"]["template"]["metadata"]
    namespace.cluster.must("PATCH", namespace.path(*PODS, "pod-2"), {"metadata": labels})
    source = re.search(r"k8s://inference(\S+)", page)[1]
    async with watching(f"k8s://{namespace.name}{source}") as watch:
        found = [(str(target), target.options.role) for target in await anext(watch)]
    assert found == [("http://192.0.2.2:8000", "prefill")]


async def test_the_deployment_finds_pods_with_its_own_settings(namespace, monkeypatch, tmp_path):
    settings = settings_in_pod(
        MANIFESTS, tmp_path, monkeypatch, namespace.name, REDIS_URL="redis://a"
    )
    namespace.add_pod(1)
    async with watching(str(*settings.backends)) as watch:
        await becomes(watch, 1)


@pytest.mark.parametrize("values", [EVERYTHING, {"secret": {"files": []}, "rbac": {"pods": False}}])
async def test_it_accepts_what_the_chart_renders(cluster, values):
    # The operators' own schemas are not at hand, so for their kinds only the envelope is checked.
    for group, version, kind in [
        ("monitoring.coreos.com", "v1", "ServiceMonitor"),
        ("keda.sh", "v1alpha1", "ScaledObject"),
    ]:
        plural = f"{kind.lower()}s"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [served | {"schema": {"openAPIV3Schema": anything}}]
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        path = f"/apis/{group}/{version}/{plural}"
        await until(lambda path=path: cluster.call("GET", path)[0].status == 200)
    namespace = Namespace(cluster, render(values))
    deployment = cluster.must("GET", namespace.path("apps/v1", "deployments", "lbproxy"))
    assert deployment["spec"]["replicas"] == 2


def test_helm_installs_it_and_an_upgrade_keeps_valkeys_password(cluster, tmp_path):
    namespace = Namespace(cluster, [])
    access = (
        *(f"--kube-apiserver=https://127.0.0.1:{cluster.port}", f"--namespace={namespace.name}"),
        *(f"--kube-token={cluster.admin_token}", f"--kube-ca-file={cluster.folder}/ca.crt"),
        f"--kubeconfig={os.devnull}",
    )

    def installed(models):
        values = ("--reuse-values", f"--set=models={models},valkey.enabled=true")
        run("helm", "upgrade", "--install", "lbproxy", CHART, *values, *access)
        secret = cluster.must("GET", namespace.path("v1", "secrets", "lbproxy-valkey"))
        deployments = cluster.must("GET", namespace.path("apps/v1", "deployments"))["items"]
        return secret["data"], [each["metadata"]["generation"] for each in deployments]

    first = installed("# One")
    assert (installed("# Two"), first[1]) == (first, [1, 1])


async def test_follows_a_service(cluster, namespace):
    namespace.add_slice("a", {1: {"ready": True}, 2: {}, 3: {"ready": False}})
    namespace.add_slice("empty", {})
    namespace.add_slice("foreign", {9: {}}, service="other")
    async with watching(f"k8s://{namespace.name}/vllm:http") as watch:
        await becomes(watch, 1, 2)
        namespace.add_slice("b", {4: {"ready": True}})
        await becomes(watch, 1, 2, 4)
        changed = {1: {"ready": True, "terminating": True}, 2: {"ready": False}, 3: {"ready": True}}
        cluster.must("PATCH", namespace.path(*SLICES, "a"), {"endpoints": as_endpoints(changed)})
        await becomes(watch, 3, 4)
        cluster.must("DELETE", namespace.path(*SLICES, "b"))
        await becomes(watch, 3)


async def test_follows_pods_by_label(cluster, namespace, monkeypatch):
    monkeypatch.setattr(kubernetes, "_PAGE_ITEMS", 2)
    for number in (1, 2, 3, 4):
        namespace.add_pod(number)
    namespace.add_pod(5, ready="False")
    namespace.add_pod(6, app="other")
    async with watching(f"k8s://{namespace.name}:http?selector=app%3Dvllm") as watch:
        await becomes(watch, 1, 2, 3, 4)
        namespace.set_ready(5, "True")
        await becomes(watch, 1, 2, 3, 4, 5)
        namespace.set_ready(1, "False")
        await becomes(watch, 2, 3, 4, 5)
        relabelled = {"metadata": {"labels": {"app": "debug"}}}
        cluster.must("PATCH", namespace.path(*PODS, "pod-2"), relabelled)
        await becomes(watch, 3, 4, 5)
        cluster.must("DELETE", namespace.path(*PODS, "pod-3"))
        await becomes(watch, 4, 5)
        terminating = cluster.must("GET", namespace.path(*PODS, "pod-3"))
        assert terminating["status"]["conditions"][0]["status"] == "True"


@pytest.mark.parametrize("compacted", [False, True])
async def test_sees_a_pod_deleted_between_two_watches(cluster, namespace, monkeypatch, compacted):
    monkeypatch.setattr(kubernetes, "WATCH_SECONDS", 1)
    namespace.add_pod(1)
    namespace.add_pod(2)
    async with watching(f"k8s://{namespace.name}:8000?selector=app%3Dvllm") as watch:
        await becomes(watch, 1, 2)
        await becomes(watch, 1, 2)  # The first watch has ended, and the next has not begun.
        listed = cluster.must("GET", namespace.path(*PODS))["metadata"]["resourceVersion"]
        cluster.must("DELETE", namespace.path(*PODS, "pod-1") + "?gracePeriodSeconds=0")
        namespace.add_pod(3)
        if compacted:
            latest = cluster.must("GET", namespace.path(*PODS))["metadata"]["resourceVersion"]
            variables = os.environ | {"ETCDCTL_API": "3"}
            run("etcdctl", f"--endpoints={cluster.etcd}", "compact", latest, env=variables)
            query = f"?watch=1&timeoutSeconds=1&resourceVersion={listed}"
            assert cluster.must("GET", namespace.path(*PODS) + query)["object"]["code"] == 410
        await becomes(watch, 2, 3)
        namespace.add_pod(4)
        await becomes(watch, 2, 3, 4)


async def test_reads_the_token_afresh(namespace, tmp_path):
    namespace.add_pod(1)
    async with watching(f"k8s://{namespace.name}:8000?selector=app%3Dvllm") as watch:
        await becomes(watch, 1)
        (tmp_path / "token").write_text("no-longer-the-token-that-listed")
        with pytest.raises(OSError, match="401"):
            await anext(watch)
