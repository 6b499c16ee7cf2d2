# ruff: noqa: F401, F811
"""The Helm chart, installed on a real API server. That has no kubelet, so the test runs the gateway as a pod would."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from smg.cli import parse_config
from tests.support.engines import Vllm
from tests.support.gateway import END, eventually, gateway
from tests.support.kubernetes import real_cluster, write_kubeconfig

CHART = Path(__file__).parents[2] / "deploy/chart"
EVERYTHING = {
    "replicas": 3,
    "config": {"grpc-port": 30001, "max-concurrent-requests": 2_000_000, "shutdown-grace-secs": 20.5, "host": "::"},
    "discovery": {"prefillSelector": {"role": "prefill"}, "decodeSelector": {"role": "decode"}, "allNamespaces": True},
    "secrets": {"apiKeys": "clients", "adminKeys": "operators", "tls": "certificate"},
    "volumes": [{"name": "models", "emptyDir": {}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
}


class Operator:
    """Has the cluster's tools, and a namespace that admits only restricted pods."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.namespace = cluster, folder, folder.name.replace("_", "-").lower()
        self.kubeconfig = write_kubeconfig(folder / "kubeconfig", cluster)
        self.run("kubectl", "create", "namespace", self.namespace)
        self.run("kubectl", "label", "namespace", self.namespace, "pod-security.kubernetes.io/warn=restricted")

    def run(self, program, *arguments):
        command = [self.cluster.programs / program, *arguments, "--namespace", self.namespace]
        env = {"KUBECONFIG": self.kubeconfig, "HOME": str(self.folder)}
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
        assert "PodSecurity" not in done.stderr and "unknown field" not in done.stderr
        assert done.returncode == 0 or done.stdout.startswith("no"), done.stdout + done.stderr
        return done.stdout.strip()

    def install(self, values) -> Path:
        """Returns the gateway's file of settings."""
        (self.folder / "values.json").write_text(json.dumps(values))
        self.run("helm", "lint", "--strict", CHART, "--values", self.folder / "values.json")
        self.run("helm", "install", "smg", CHART, "--values", self.folder / "values.json")
        (self.folder / "smg.yaml").write_text(self.get("configmap")["data"]["smg.yaml"])
        return self.folder / "smg.yaml"

    def get(self, kind):
        return json.loads(self.run("kubectl", "get", kind, "smg", "--output=json"))

    def gateway_may(self, *action):
        return (
            self.run("kubectl", "auth", "can-i", *action, f"--as=system:serviceaccount:{self.namespace}:smg") == "yes"
        )


@pytest.fixture
def operator(real_cluster, tmp_path):
    return Operator(real_cluster, tmp_path)


def test_by_default_it_has_no_permissions_on_a_real_cluster(operator):
    config = parse_config([f"--config={operator.install({})}"], {})
    assert not config.service_discovery and not operator.gateway_may("list", "pods")
    assert operator.get("deployment")["spec"]["template"]["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize("key", ["api-key", "worker-api-key", "grpc_port"])
def test_a_key_or_a_misspelled_setting_is_refused_on_a_real_cluster(operator, key):
    with pytest.raises(AssertionError, match=f"config.{key}: "):
        operator.install({"config": {key: "1"}})


def test_every_value_reaches_the_gateway_on_a_real_cluster(operator):
    config = parse_config([f"--config={operator.install(EVERYTHING)}"], {})
    deployment = operator.get("deployment")["spec"]
    pod = deployment["template"]["spec"]
    (container,) = pod["containers"]
    assert (deployment["replicas"], pod["terminationGracePeriodSeconds"]) == (3, 35)
    assert (config.max_concurrent_requests, config.prefill_selector) == (2_000_000, ["role=prefill"])
    assert {port["name"]: port["port"] for port in operator.get("service")["spec"]["ports"]} == {
        "http": config.port,
        "grpc": config.grpc_port,
    }
    assert container["readinessProbe"]["httpGet"] == {"path": "/readiness", "port": "http", "scheme": "HTTPS"}
    secrets = {volume["name"]: volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume}
    mounted = {Path(mount["mountPath"]): secrets.get(mount["name"]) for mount in container["volumeMounts"]}
    files = [config.api_key_file, config.admin_key_file, config.tls_key_path]
    assert [mounted[file.parent] for file in files] == ["clients", "operators", "certificate"]
    assert eventually(lambda: operator.gateway_may("watch", "pods", "--all-namespaces"))


def test_its_account_can_find_workers_and_no_more_on_a_real_cluster(operator):
    engine, cluster = Vllm(), operator.cluster
    file = operator.install({"discovery": {"selector": {"app": "engine"}, "port": engine.port}})
    cluster.put("engine", {"app": "engine"}, operator.namespace)
    assert eventually(lambda: operator.gateway_may("list", "pods"))
    assert not (operator.gateway_may("list", "secrets") or operator.gateway_may("list", "pods", "--all-namespaces"))

    token = operator.run("kubectl", "create", "token", "smg")
    env = {"KUBECONFIG": write_kubeconfig(operator.folder / "pod", cluster, token), "no_proxy": "127.0.0.1"}
    with gateway([], f"--config={file}", "--host=127.0.0.1", "--prometheus-port=0", env=os.environ | env) as gw:
        gw.engines.append(engine)
        gw.say("Hi", END)
        assert gw.chat().text == "Hi"
