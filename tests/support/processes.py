"""Reaches each process of a gateway that has several."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import grpc
import httpx
import psutil

from tests.support.gateway import Gateway, eventually


def members(gw: Gateway) -> list[psutil.Process]:
    """Those that are listening, oldest first."""
    children = [child for child in psutil.Process(gw.process.pid).children() if not is_gone(child)]
    serving = [child for child in children if "smg.processes" in child.cmdline()]
    listening = [child for child in serving if any(c.status == "LISTEN" for c in child.net_connections())]
    return sorted(listening, key=lambda child: (child.create_time(), child.pid))


def is_gone(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def member_serving(gw: Gateway, client_port: int) -> int:
    """The position among `members` of the one that holds this connection."""
    holds = [any(c.raddr and c.raddr.port == client_port for c in m.net_connections()) for m in members(gw)]
    return holds.index(True)


@contextmanager
def clients_of_each(gw: Gateway, count: int = 1, processes: int = 2) -> Iterator[list[list[httpx.Client]]]:
    """For each member, `count` clients whose open connection is to it. The kernel deals them out at random."""
    assert eventually(lambda: len(members(gw)) == processes and httpx.get(f"{gw.url}/readiness").is_success, 120)
    found: list[list[httpx.Client]] = [[] for _ in range(processes)]
    limits = httpx.Limits(keepalive_expiry=None)
    with ExitStack() as stack:
        while min(map(len, found)) < count:
            client = stack.enter_context(httpx.Client(base_url=gw.url, timeout=120, limits=limits, verify=False))
            _, port = client.get("/liveness").extensions["network_stream"].get_extra_info("client_addr")
            found[member_serving(gw, port)].append(client)
        yield [clients[:count] for clients in found]


@contextmanager
def channels_of_each(gw: Gateway, processes: int = 2) -> Iterator[list[grpc.Channel]]:
    """For each member, a gRPC channel to it."""
    assert eventually(lambda: gw.log.count("Listening on grpc://") >= processes, 120)
    (port,) = {int(port) for port in re.findall(r"Listening on grpc://127.0.0.1:(\d+)", gw.log)}

    def our_ports() -> set[int]:
        return {c.laddr.port for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port}

    found: dict[int, grpc.Channel] = {}
    with ExitStack() as stack:
        while len(found) < processes:
            before = our_ports()
            channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])
            grpc.channel_ready_future(stack.enter_context(channel)).result(60)
            (ours,) = our_ports() - before
            found[member_serving(gw, ours)] = channel
        yield list(found.values())
