"""Two Kubernetes API servers on loopback with one interface: a fake, and the real one where it is installed.

Neither runs a pod. A test writes the status that a kubelet would. To use them, import the three fixtures.
"""

import json
import os
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest

from tests.support.gateway import free_port

TOKEN, POWERLESS_TOKEN = "admin-token", "powerless-token"


def _manifest(name, labels, namespace="default", ip="127.0.0.1", ready=True, annotations=None):
    conditions = [{"type": "Ready", "status": str(ready)}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations or {}},
        "spec": {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]},
        "status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions},
    }


def write_kubeconfig(path, cluster, token=TOKEN):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster.address}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    path.write_text(json.dumps(config))
    return str(path)


class FakeCluster:
    def __init__(self):
        self.port = free_port()
        self.address = {"server": f"http://127.0.0.1:{self.port}"}
        self.pods, self.history = {}, []  # a resource version is a length of the history
        self.oldest_version = 0
        self.changed = threading.Condition()

    def start(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), _FakeApi)
        self.server.cluster, self.server.stopped = self, False
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()
        with self.changed:
            self.server.stopped = True
            self.changed.notify_all()

    def put(self, name, labels, namespace="default", **details):
        self._write((namespace, name), _manifest(name, labels, namespace, **details))

    def terminate(self, name):
        pod = self.pods["default", name]
        self._write(
            ("default", name), pod | {"metadata": pod["metadata"] | {"deletionTimestamp": "2030-01-01T00:00:00Z"}}
        )

    def delete(self, name, namespace="default"):
        self._write((namespace, name), None)

    def clear(self):
        self.pods.clear()

    def compact(self):
        """Expires every watch that has not seen the latest change."""
        self.oldest_version = len(self.history)

    def _write(self, key, pod):
        with self.changed:
            self.history.append((self.pods.pop(key, None), pod))
            if pod:
                self.pods[key] = pod
            self.changed.notify_all()


class _FakeApi(BaseHTTPRequestHandler):
    def do_GET(self):
        cluster, url = self.server.cluster, urlsplit(self.path)
        query, path = dict(parse_qsl(url.query)), url.path.split("/")
        self.namespace = path[4] if path[3] == "namespaces" else None
        self.labels = dict(pair.split("=") for pair in query["labelSelector"].split(","))
        allowed = self.headers["authorization"] == f"Bearer {TOKEN}"
        self.send_response(200 if allowed else 403)
        self.send_header("content-type", "application/json")
        self.end_headers()
        with cluster.changed, suppress(ConnectionError):
            if not allowed:
                self.send({"kind": "Status", "code": 403, "message": "pods is forbidden"})
            elif "watch" in query:
                self.watch(cluster, int(query["resourceVersion"]))
            else:
                pods = [pod for pod in cluster.pods.values() if self.matches(pod)]
                self.send(
                    {"kind": "PodList", "metadata": {"resourceVersion": str(len(cluster.history))}, "items": pods}
                )

    def watch(self, cluster, version):
        while not self.server.stopped:
            if version < cluster.oldest_version:
                self.send({"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}})
                return
            for before, after in cluster.history[version:]:
                version += 1
                was, now = self.matches(before), self.matches(after)
                if was or now:
                    pod, kind = (after, "MODIFIED" if was else "ADDED") if now else (before, "DELETED")
                    metadata = pod["metadata"] | {"resourceVersion": str(version)}
                    self.send({"type": kind, "object": pod | {"metadata": metadata}})
            cluster.changed.wait()

    def matches(self, pod):
        in_scope = pod and self.namespace in (None, pod["metadata"]["namespace"])
        return in_scope and self.labels.items() <= pod["metadata"]["labels"].items()

    def send(self, body):
        self.wfile.write(json.dumps(body).encode() + b"\n")

    def log_message(self, *_):
        pass


class RealCluster:
    """etcd and kube-apiserver, from the folder `programs`."""

    def __init__(self, programs, folder):
        self.programs, self.folder, self.port = programs, folder, free_port()
        self.address = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        (folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n{POWERLESS_TOKEN},nobody,2\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True, capture_output=True)
        self.etcd_url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.etcd = self._launch(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        )

    def _launch(self, program, *flags):
        with (self.folder / f"{program}.log").open("a") as log:
            return subprocess.Popen([self.programs / program, *flags], stdout=log, stderr=log)

    def start(self):
        self.server = self._launch(
            "kube-apiserver",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--etcd-servers={self.etcd_url}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount",
            "--service-account-issuer=test",
            f"--service-account-key-file={self.folder}/accounts.key",
            f"--service-account-signing-key-file={self.folder}/accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        deadline = time.monotonic() + 120
        while self.server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError, OSError):
                self._call("GET", "/readyz")
                self._call("GET", "/api/v1/namespaces/default")
                return
            time.sleep(0.2)
        raise RuntimeError(f"kube-apiserver did not start: see {self.folder}")

    def stop(self):
        self.server.kill()
        self.server.wait()

    def put(self, name, labels, namespace="default", **details):
        path, manifest = f"/api/v1/namespaces/{namespace}/pods/{name}", _manifest(name, labels, namespace, **details)
        for part, suffix in [("spec", ""), ("status", "/status")]:
            body = {key: manifest[key] for key in ("apiVersion", "kind", "metadata", part)}
            self._call("PATCH", f"{path}{suffix}?fieldManager=test&force=true", body)

    def terminate(self, name):
        self._call("DELETE", f"/api/v1/namespaces/default/pods/{name}?gracePeriodSeconds=600")

    def delete(self, name, namespace="default"):
        self._call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0")

    def clear(self):
        for pod in self._call("GET", "/api/v1/pods").json()["items"]:
            self.delete(pod["metadata"]["name"], pod["metadata"]["namespace"])

    def _call(self, method, path, body=None):
        headers = {"authorization": f"Bearer {TOKEN}"} | (
            {"content-type": "application/apply-patch+yaml"} if body else {}
        )
        trust = ssl.create_default_context(cafile=self.address["certificate-authority"])
        options = {"json": body, "headers": headers, "verify": trust, "trust_env": False, "timeout": 30}
        response = httpx.request(method, self.address["server"] + path, **options)
        if response.is_error:
            raise OSError(response.text)
        return response


@pytest.fixture
def fake_cluster():
    cluster = FakeCluster()
    cluster.start()
    yield cluster
    cluster.stop()


@pytest.fixture(scope="session")
def real_cluster(tmp_path_factory):
    if not (programs := os.environ.get("SMG_TEST_KUBERNETES")):
        pytest.skip("needs a real API server: run `make test-kubernetes`")
    cluster = RealCluster(Path(programs), tmp_path_factory.mktemp("kubernetes"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.etcd.kill()
        cluster.etcd.wait()
        cluster.stop()


@pytest.fixture(params=["fake_cluster", "real_cluster"])
def cluster(request, tmp_path, monkeypatch):
    """Each API server in turn, with no pods, and with KUBECONFIG pointing at it."""
    server = request.getfixturevalue(request.param)
    server.clear()
    monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "kubeconfig", server))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return server
