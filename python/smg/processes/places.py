"""Admission's limits, and its order, for all the processes together."""

import math

from smg.config import Config
from smg.fleet.admission import Places
from smg.processes.board import Board


class SharedPlaces(Places):
    """`running` and `waiting` stay this process's own counts."""

    def __init__(self, config: Config, board: Board, seat: int) -> None:
        super().__init__(config)
        self._board, self._seat = board, seat

    def take(self, waiting_since: float | None) -> bool:
        if waiting_since is not None:
            self._board.first_waiting[self._seat] = waiting_since
        is_next = min(self._board.first_waiting) >= (math.inf if waiting_since is None else waiting_since)
        if not (is_next and self._claim(self._board.running, self.limit)):
            return False
        self.running += 1
        return True

    def give_back(self) -> None:
        self._board.running[self._seat] = self.running = self.running - 1
        self._wake_next()

    def join_queue(self) -> bool:
        has_room = self._claim(self._board.waiting, self.queue_size)
        self.waiting += has_room
        return has_room

    def leave_queue(self) -> None:
        self._board.waiting[self._seat] = self.waiting = self.waiting - 1

    def note_first_waiting(self, since: float | None) -> None:
        self._board.first_waiting[self._seat] = math.inf if since is None else since
        self._wake_next()

    def _claim(self, counts: "memoryview[int]", limit: int) -> bool:
        """Far from the limit no lock is needed, since each other process has at most one claim that we cannot see."""
        if sum(counts) + self._board.seats <= limit:
            counts[self._seat] += 1
            if sum(counts) + self._board.seats <= limit:
                return True
            counts[self._seat] -= 1
        with self._board.locked():
            has_room = sum(counts) < limit
            counts[self._seat] += has_room
        return has_room

    def _wake_next(self) -> None:
        waits = self._board.first_waiting.tolist()
        if (oldest := min(waits)) < waits[self._seat] and sum(self._board.running) < self.limit:
            self._board.ring(waits.index(oldest))
