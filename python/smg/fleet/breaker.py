"""A circuit breaker for one worker."""

import asyncio
from collections.abc import Callable
from typing import Literal

State = Literal["closed", "open", "half_open"]


class Breaker:
    """Opens after `threshold` faults in a row. After each `cooldown` it lets one request through."""

    def __init__(self, threshold: int, cooldown: float, on_change: Callable[[], None]) -> None:
        self._threshold, self._cooldown, self._on_change = threshold, cooldown, on_change
        self._faults = 0
        self._timer: asyncio.TimerHandle | None = None
        self.state: State = "closed"

    def admit(self) -> None:
        """The trial reopens the breaker until it succeeds, so a trial that is cancelled needs no bookkeeping."""
        if self.state == "half_open":
            self._enter("open")

    def succeed(self) -> None:
        self._faults = 0
        if self.state != "closed":
            self._enter("closed")

    def fail(self) -> None:
        self._faults += 1
        if self._faults >= self._threshold and self.state != "open":
            self._enter("open")

    def _enter(self, state: State) -> None:
        if self._timer:
            self._timer.cancel()
        self.state = state
        if state == "open":
            self._timer = asyncio.get_running_loop().call_later(self._cooldown, self._enter, "half_open")
        self._on_change()
