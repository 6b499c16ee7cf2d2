"""One of the processes that serve."""

import asyncio
import os
import socket
import time
from typing import NamedTuple

from smg.address import Address
from smg.config import Config
from smg.errors import SetupError
from smg.fleet.worker import Worker
from smg.pipeline import Pipeline
from smg.pipeline.readings import read_metrics
from smg.pipeline.siblings import Siblings
from smg.processes.board import Board, BoardFiles, Standing
from smg.processes.link import Link
from smg.processes.loads import LoadExchange
from smg.processes.places import SharedPlaces
from smg.processes.roster import Entry, conform
from smg.serving import listening, when_ready
from smg.shutdown import Shutdown
from smg.tasks import first_to_end, for_ever, spawn
from smg.telemetry.metrics import watch_loop_lag
from smg.telemetry.tallies import Snapshot

_TICK_SECONDS = 0.01
_WARM_UP_SECONDS = 60.0
_ORPHAN_SECONDS = 5.0


class Seating(NamedTuple):
    """What the supervisor gives a new member."""

    config: Config
    seat: int
    board: BoardFiles
    link: int  # a descriptor


async def serve_as_member(seating: Seating) -> None:
    member = _Member(seating, await Link.over(socket.socket(fileno=seating.link)))
    await member.run()


class _Member(Siblings):
    def __init__(self, seating: Seating, link: Link) -> None:
        self._config, self._seat, self._link = seating.config, seating.seat, link
        self._board = Board(seating.board)
        self.places = SharedPlaces(self._config, self._board, self._seat)
        self._shutdown = Shutdown()
        self._unmet_roster: dict[Address, Entry] | None = None

    async def run(self) -> None:
        spawn(self._answer_supervisor())
        try:
            self._pipeline = pipeline = Pipeline(self._config, self)
            await pipeline.fleet.catalog.load_from_flags()
            await self._link.call("join")
            await self._warm_up()
            self._post_standing()
            async with listening(pipeline) as listeners:
                await self._link.call("note_listening")
                drain = self._shutdown.drain(pipeline, listeners.has_unsent)
                await first_to_end(drain, self._keep_in_step(), self._announce(), watch_loop_lag())
                self._board.standing[self._seat] = Standing.ABSENT
        except SetupError as error:
            await self._link.call("note_failure", str(error))

    async def _warm_up(self) -> None:
        """While another process can take the connections, this one first meets the workers."""
        workers, deadline = self._pipeline.fleet.workers, time.monotonic() + _WARM_UP_SECONDS
        while any(self._board.standing) and time.monotonic() < deadline:
            ready = self._pipeline.fleet.is_ready
            if all(worker.dialled.is_set() or (ready and not worker.engine) for worker in workers.values()):
                return
            await asyncio.sleep(_TICK_SECONDS)

    async def _keep_in_step(self) -> None:
        loads = LoadExchange(self._pipeline.fleet, self._board, self._seat)
        asyncio.get_running_loop().add_reader(self._board.bell(self._seat), self._on_bell)
        while True:
            loads.swap()
            self._post_standing()
            self._pipeline.admission.advance()  # a process that died rang no bell
            if self._unmet_roster is not None:
                await self._take_roster(self._unmet_roster)
            await asyncio.sleep(_TICK_SECONDS)

    def _post_standing(self) -> None:
        self._board.standing[self._seat] = Standing.READY if self._pipeline.fleet.is_ready else Standing.UNREADY

    def _on_bell(self) -> None:
        self._board.hush(self._seat)
        self._pipeline.admission.advance()

    async def _announce(self) -> None:
        await self._link.call("note_ready", await when_ready(self._pipeline))
        await for_ever()

    # What the routes ask of the other processes.

    @property
    def are_ready(self) -> bool:
        return Standing.UNREADY not in self._board.standing.tolist()

    async def metrics(self) -> Snapshot:
        total: Snapshot = await self._link.call("metrics")
        return total

    async def share(self, worker: Worker) -> None:
        entry = None if worker.draining else (worker.role, worker.bootstrap_port)
        await self._link.call("set_worker", worker.address, entry)

    async def forget_cache(self, address: Address) -> None:
        await self._link.call("tell_all", "forget_cache", address)

    async def abort(self, caller: int, rid: str | None) -> bool:
        return any(await self._link.call("tell_all", "abort", caller, rid))

    # What the supervisor asks of this one.

    async def _answer_supervisor(self) -> None:
        await self._link.serve(
            {
                "take_roster": self._take_roster,
                "forget_cache": self._forget_cache,
                "abort": self._abort,
                "metrics": self._read_metrics,
                "stop": self._stop,
            }
        )
        asyncio.get_running_loop().call_later(_ORPHAN_SECONDS, os._exit, 1)
        await self._stop(True)

    async def _take_roster(self, entries: dict[Address, Entry]) -> None:
        self._unmet_roster = None if conform(self._pipeline.fleet, entries) else entries

    async def _forget_cache(self, address: Address) -> None:
        if worker := self._pipeline.fleet.workers.get(address):
            self._pipeline.fleet.forget_cache(worker)

    async def _abort(self, caller: int, rid: str | None) -> bool:
        return bool(self.on_abort and self.on_abort(caller, rid))

    async def _read_metrics(self) -> Snapshot:
        return read_metrics(self._pipeline.fleet, self.places)

    async def _stop(self, at_once: bool) -> None:
        if not self._board.standing[self._seat] and not self._shutdown.asked.is_set():
            os._exit(0)  # it has served nobody, and a thread that is loading a tokenizer cannot be cancelled
        self._shutdown.asked.set()
        if at_once:
            self._shutdown.hurried.set()
