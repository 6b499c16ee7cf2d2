"""One RPC, and the RPCs that `Abort` can reach."""

import asyncio
from collections.abc import Mapping
from typing import Any

import grpc

from smg.errors import invalid
from smg.pipeline import Pipeline
from smg.telemetry.record import ID_HEADER, Record

_MODEL_HEADER = "x-smg-model"
_MAX_RID = 1024


class Call:
    """Made in the RPC's own task."""

    def __init__(
        self, pipeline: Pipeline, context: "grpc.aio.ServicerContext[Any, Any]", abortable: "Abortable"
    ) -> None:
        self.pipeline, self.context, self.abortable = pipeline, context, abortable
        self.headers: dict[str, str] = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
        self.record = Record(self.headers.get(ID_HEADER))
        self.trailers = [(ID_HEADER, self.record.id)]
        self.caller = 0  # stands for its key
        self.rids: set[str] = set()
        self.ended_because: str | None = None  # if the gateway ended it
        self._task = asyncio.current_task()

    @property
    def model(self) -> str | None:
        """For the messages that have no field for it."""
        return self.headers.get(_MODEL_HEADER)

    def add_headers(self, trace_headers: Mapping[str, str]) -> None:
        """A message's own headers come before the metadata's."""
        own = {name.lower(): value for name, value in trace_headers.items()}
        if "traceparent" in own:
            self.headers.pop("tracestate", None)  # it belongs to another trace
        self.headers |= own

    def answer_to(self, *rids: str) -> None:
        """Lets its caller abort it by any of these ids."""
        for rid in rids:
            if len(rid) > _MAX_RID:
                raise invalid("rid", f"is over {_MAX_RID} characters long.")
            self.abortable.add(self, rid)

    def end(self, reason: str) -> None:
        if self._task and self.ended_because is None:
            self.ended_because = reason
            self._task.cancel()


class Abortable:
    """The calls in flight, by caller and id. Each leaves when it ends."""

    def __init__(self) -> None:
        self._calls: dict[tuple[int, str], set[Call]] = {}

    def add(self, call: Call, rid: str) -> None:
        call.rids.add(rid)
        self._calls.setdefault((call.caller, rid), set()).add(call)

    def remove(self, call: Call) -> None:
        while call.rids:
            calls = self._calls[key := (call.caller, call.rids.pop())]
            calls.remove(call)
            if not calls:
                del self._calls[key]

    def abort(self, caller: int, rid: str | None) -> bool:
        """Ends the caller's calls with this id, or all of them, and says whether there were any."""
        keys = [key for key in self._calls if key[0] == caller] if rid is None else [(caller, rid)]
        found = {call for key in keys for call in self._calls.get(key, ())}
        for call in found:
            call.end("The request was aborted.")
        return bool(found)
