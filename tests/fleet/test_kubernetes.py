# ruff: noqa: F401, F811 - the imported fixtures
import asyncio
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from smg.errors import SetupError
from smg.fleet import kubernetes
from smg.fleet.kubernetes import Pod, follow_pods
from tests.support.kubernetes import POWERLESS_TOKEN, cluster, fake_cluster, real_cluster, write_kubeconfig

ENGINE = {"app": "engine", "model": "small"}
only_fake = pytest.mark.parametrize("cluster", ["fake_cluster"], indirect=True)


class Reports(list):
    def reach(self, *pods):
        deadline = time.monotonic() + 30
        while self[-1:] != [set(pods)] and time.monotonic() < deadline:
            time.sleep(0.01)
        assert self[-1:] == [set(pods)]


@contextmanager
def following(namespace="default", **selectors):
    reports = Reports()
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(follow_pods(selectors or {"regular": ENGINE}, namespace, 9000, reports.append))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
        thread.start()
        try:
            yield reports
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
            with suppress(asyncio.CancelledError):
                task.result()


def pod(n):
    return Pod(f"127.0.0.{n}", 9000, "regular")


def put(cluster, n, labels=ENGINE, **details):
    cluster.put(f"engine-{n}", labels, ip=f"127.0.0.{n}", **details)


def test_only_ready_pods_with_every_label_are_reported(cluster):
    put(cluster, 1)
    put(cluster, 2, ready=False)
    put(cluster, 3, {"app": "engine"})
    put(cluster, 4, namespace="kube-public")
    with following() as reports:
        reports.reach(pod(1))
        put(cluster, 1, ENGINE | {"note": "irrelevant"})
        put(cluster, 2)
        reports.reach(pod(1), pod(2))
    assert len(reports) == 2


@pytest.mark.parametrize(
    "leave",
    [
        lambda cluster: put(cluster, 2, ready=False),
        lambda cluster: put(cluster, 2, ENGINE | {"model": "large"}),
        lambda cluster: cluster.terminate("engine-2"),
        lambda cluster: cluster.delete("engine-2"),
    ],
    ids=["unready", "relabelled", "terminating", "deleted"],
)
def test_a_pod_leaves(cluster, leave):
    put(cluster, 1)
    put(cluster, 2)
    with following() as reports:
        reports.reach(pod(1), pod(2))
        leave(cluster)
        reports.reach(pod(1))


def test_no_namespace_means_all(cluster):
    cluster.put("twin", ENGINE, ip="127.0.0.1")
    cluster.put("twin", ENGINE, "kube-public", ip="127.0.0.2")
    with following(None) as reports:
        reports.reach(pod(1), pod(2))
        cluster.delete("twin")
        reports.reach(pod(2))


def test_roles_and_bootstrap_ports(cluster, caplog):
    prefill, decode = {"role": "prefill"}, {"role": "decode"}
    put(cluster, 1, prefill, annotations={"sglang.ai/bootstrap-port": "8998"})
    put(cluster, 2, prefill, annotations={"sglang.ai/bootstrap-port": "89980"})
    put(cluster, 3, decode)
    with following(prefill=prefill, decode=decode) as reports:
        reports.reach(Pod("127.0.0.1", 9000, "prefill", 8998), Pod("127.0.0.3", 9000, "decode"))
    assert "default/engine-2 is left out" in caplog.text


def test_workers_stay_through_a_restart_of_the_api_server(cluster):
    put(cluster, 1)
    with following() as reports:
        reports.reach(pod(1))
        cluster.stop()
        time.sleep(0.3)
        cluster.start()
        put(cluster, 2)
        reports.reach(pod(1), pod(2))
    assert len(reports) == 2


@only_fake
def test_the_api_server_may_start_late(cluster):
    cluster.stop()
    with following() as reports:
        time.sleep(0.5)
        put(cluster, 1)
        cluster.start()
        reports.reach(pod(1))


@only_fake
def test_changes_missed_by_an_expired_watch_are_found(cluster):
    put(cluster, 1)
    with following() as reports:
        reports.reach(pod(1))
        with cluster.changed:
            cluster.delete("engine-1")
            put(cluster, 2)
            cluster.compact()
        reports.reach(pod(2))
        put(cluster, 3)
        reports.reach(pod(2), pod(3))
    assert len(reports) == 3


@only_fake
def test_changes_missed_by_a_silent_watch_are_found(cluster, monkeypatch):
    monkeypatch.setattr(kubernetes, "_RELIST_SECONDS", 0.5)
    put(cluster, 1)
    with following() as reports:
        reports.reach(pod(1))
        with cluster.changed:
            cluster.clear()
        reports.reach()


def refusal(labels=ENGINE):
    with pytest.raises(SetupError) as raised:
        asyncio.run(asyncio.wait_for(follow_pods({"regular": labels}, "default", 9000, print), 30))
    return str(raised.value)


def test_a_missing_permission_is_named(cluster, tmp_path):
    write_kubeconfig(tmp_path / "kubeconfig", cluster, POWERLESS_TOKEN)
    assert "pods is forbidden" in refusal()


@only_fake
def test_setup_faults_are_named(cluster, tmp_path, monkeypatch):
    assert "no labels" in refusal({})
    (tmp_path / "kubeconfig").write_text("{")
    assert "set KUBECONFIG" in refusal()
    (tmp_path / "kubeconfig").unlink()
    assert "not found" in refusal()
    monkeypatch.setitem(sys.modules, "lightkube", None)
    assert "smg-gateway[kubernetes]" in refusal()
