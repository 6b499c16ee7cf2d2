"""Follows the pods that are ready to serve, through the Kubernetes API."""

from __future__ import annotations

import asyncio
import logging
import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from smg.errors import SetupError
from smg.tasks import run_all

if TYPE_CHECKING:
    from lightkube import AsyncClient
    from lightkube.resources.core_v1 import Pod as Manifest

_log = logging.getLogger(__name__)

_BOOTSTRAP_ANNOTATION = "sglang.ai/bootstrap-port"
_RELIST_SECONDS = 300.0  # a watch whose connection died silently looks like a quiet cluster
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0
_REFUSED = (400, 401, 403, 422)
_EXPIRED = 410


@dataclass(frozen=True, slots=True)
class Pod:
    host: str  # an IPv6 address has no brackets
    port: int
    role: str
    bootstrap_port: int | None = None


async def follow_pods(
    selectors: Mapping[str, Mapping[str, str]], namespace: str | None, port: int, on_change: Callable[[set[Pod]], None]
) -> None:
    """Calls `on_change` with all the ready pods whenever they change, until cancelled.

    `selectors` has each role's labels, and no `namespace` means all of them. While the API server cannot be
    reached, the last set stands. A missing configuration, or a refusal of the first listing, is a SetupError.
    """
    for role, labels in selectors.items():
        if not labels:
            raise SetupError(f"The selector for {role} workers has no labels, so it would match every pod.")
    reported: set[Pod] = set()

    def report() -> None:
        nonlocal reported
        ready = {pod for watch in watches for pod in watch.ready.values()}
        if ready != reported:
            reported = ready
            on_change(set(ready))

    async with await asyncio.to_thread(_connect, namespace or "*") as client:
        watches = [_RoleWatch(client, role, labels, port, report) for role, labels in selectors.items()]
        await run_all(*(watch.run() for watch in watches))


def _connect(namespace: str) -> AsyncClient:
    try:
        import lightkube
    except ImportError as error:
        raise SetupError("Service discovery needs the `kubernetes` extra: install smg-gateway[kubernetes].") from error
    try:
        # As with kubectl, and unlike the library, KUBECONFIG comes before the pod's service account.
        path = os.environ.get("KUBECONFIG")
        config = lightkube.KubeConfig.from_file(path) if path else lightkube.KubeConfig.from_env()
        return lightkube.AsyncClient(config, namespace=namespace)
    except Exception as error:  # a damaged file surfaces as the YAML, TLS or lookup error that it causes
        advice = "Run in a pod with a service account, or set KUBECONFIG."
        raise SetupError(f"Service discovery has no usable Kubernetes configuration: {error!r}. {advice}") from error


@dataclass
class _RoleWatch:
    """Lists one role's pods and watches from there. Whatever ends the watch, it lists again."""

    client: AsyncClient
    role: str
    labels: Mapping[str, str]
    port: int
    report: Callable[[], None]

    def __post_init__(self) -> None:
        self.ready: dict[str, Pod] = {}
        self._has_listed = False
        self._pause = _FIRST_PAUSE_SECONDS

    async def run(self) -> None:
        from httpx2 import HTTPError
        from lightkube import ApiError, ConfigError

        while True:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RELIST_SECONDS):
                        await self._list_and_watch()
            except (HTTPError, ConfigError, OSError, ValueError) as error:
                code = error.status.code if isinstance(error, ApiError) else None
                if not self._has_listed and (code in _REFUSED or isinstance(error, ConfigError)):
                    raise SetupError(f"Kubernetes refuses to list the {self.role} pods: {error}") from error
                if code != _EXPIRED:
                    _log.warning("Lost sight of the %s pods, and keeping the known ones: %r", self.role, error)
                await asyncio.sleep(self._pause * random.uniform(0.5, 1))
                self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)

    async def _list_and_watch(self) -> None:
        from lightkube.resources.core_v1 import Pod as Manifest

        namespace = self.client.namespace
        listing = self.client.list(Manifest, namespace=namespace, labels={**self.labels}, chunk_size=100)
        self.ready = {_name(manifest): pod async for manifest in listing if (pod := self._serving(manifest))}
        self._has_listed = True
        self.report()
        since = listing.resourceVersion
        events = self.client.watch(Manifest, namespace=namespace, labels={**self.labels}, resource_version=since)
        async for kind, manifest in events:
            self._pause = _FIRST_PAUSE_SECONDS
            if kind != "DELETED" and (pod := self._serving(manifest)):
                self.ready[_name(manifest)] = pod
            else:
                self.ready.pop(_name(manifest), None)
            self.report()

    def _serving(self, manifest: Manifest) -> Pod | None:
        metadata, status = manifest.metadata, manifest.status
        if not metadata or metadata.deletionTimestamp or not status or not status.podIP or status.phase != "Running":
            return None
        if not any(condition.type == "Ready" and condition.status == "True" for condition in status.conditions or ()):
            return None
        annotation = (metadata.annotations or {}).get(_BOOTSTRAP_ANNOTATION)
        if annotation is None:
            return Pod(status.podIP, self.port, self.role)
        if annotation.isdecimal() and len(annotation) <= 5 and 0 < int(annotation) < 1 << 16:
            return Pod(status.podIP, self.port, self.role, int(annotation))
        _log.warning("Pod %s is left out: its %s is %r", _name(manifest), _BOOTSTRAP_ANNOTATION, annotation)
        return None


def _name(manifest: Manifest) -> str:
    return f"{manifest.metadata.namespace}/{manifest.metadata.name}" if manifest.metadata else ""
