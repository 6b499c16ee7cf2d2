"""When a failed attempt gets another."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Collection
from typing import Literal, TypeVar

from smg.config import Config
from smg.engines.status import WorkerError
from smg.errors import GatewayError
from smg.telemetry.record import current

_T = TypeVar("_T")
_BACKOFF_SECONDS = 0.02
_log = logging.getLogger(__name__)

# Another worker starts over, or carries on from the tokens so far, or can do neither.
Recovery = Literal["retry", "migrate", "impossible"]


async def until_served(
    config: Config,
    attempt: Callable[[Collection[object]], Awaitable[_T]],
    recover: Callable[[bool], Recovery] = lambda _: "retry",
) -> _T:
    """`attempt` is given the connections to avoid. `recover` is told whether migrating is allowed."""
    failed: list[object] = []
    failure: WorkerError | None = None
    retries = migrations = 0
    while True:
        try:
            return await attempt(failed)
        except WorkerError as error:
            if not error.another_may_succeed:
                raise
            failure = error
        except GatewayError as error:
            raise (failure or error) from None  # "no worker is left" says less than why the last one failed

        recovery = recover(migrations < config.max_migrations)
        if recovery == "migrate":
            failed.clear()  # what failed or was busy before these tokens may be well by now
        failed.append(failure.engine)
        retries, migrations = (0, migrations + 1) if recovery == "migrate" else (retries + 1, migrations)
        if recovery == "impossible" or retries > config.max_retries:
            raise failure
        current().note_recovery(recovery == "migrate")
        _log.debug("Trying another worker (%s) after gRPC status %d", recovery, failure.grpc_status)
        await asyncio.sleep(random.uniform(0, _BACKOFF_SECONDS * 2 ** min(retries, 6)))
