import asyncio

from smg.config import Config
from smg.fleet import discovery
from smg.fleet.fleet import Fleet
from smg.fleet.kubernetes import Pod
from tests.support.gateway import free_port


def test_a_pod_that_changes_its_role_joins_again_once_it_has_drained(monkeypatch):
    config, port = Config(pd_disaggregation=True), free_port()
    fleet = Fleet(config)

    async def follow_pods(_selectors, _namespace, _port, on_change):
        for role in ("prefill", "decode"):
            on_change({Pod("127.0.0.1", port, role)})
            while [worker.role for worker in fleet.workers.values()] != [role]:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(discovery, "follow_pods", follow_pods)
    asyncio.run(asyncio.wait_for(discovery.discover(fleet, config), 30))
    assert [(worker.role, worker.draining) for worker in fleet.workers.values()] == [("decode", False)]
