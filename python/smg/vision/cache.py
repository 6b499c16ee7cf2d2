"""Pixels that were prepared before, or are being prepared now. Only the loop's thread may call this."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Generic, TypeVar

_T = TypeVar("_T")


@dataclass(slots=True)
class _Job(Generic[_T]):
    work: Future[_T]
    result: asyncio.Future[_T]
    waiters: int = 0


class PixelCache(Generic[_T]):
    """Drops the least recently used entries to stay within a budget of bytes."""

    def __init__(self, budget: int, size: Callable[[_T], int]) -> None:
        self._room = self._budget = budget
        self._size = size
        self._entries: OrderedDict[Hashable, _T] = OrderedDict()
        self._jobs: dict[Hashable, _Job[_T]] = {}

    async def get(self, key: Hashable, threads: Executor, make: Callable[[], _T]) -> _T:
        """Callers with one key share one call of `make`, which is dropped if all leave before it starts."""
        if (found := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            return found
        job = self._jobs.get(key) or self._start(key, threads.submit(make))
        job.waiters += 1
        try:
            await asyncio.wait([job.result])  # unlike a plain await, passes no cancellation on
            return job.result.result()
        finally:
            job.waiters -= 1
            if not job.waiters and job.work.cancel():
                del self._jobs[key]

    def _start(self, key: Hashable, work: Future[_T]) -> _Job[_T]:
        job = self._jobs[key] = _Job(work, asyncio.wrap_future(work))
        job.result.add_done_callback(lambda result: self._finish(key, result))
        return job

    def _finish(self, key: Hashable, result: asyncio.Future[_T]) -> None:
        if result.cancelled():
            return
        del self._jobs[key]
        if result.exception() is None and (size := self._size(result.result())) <= self._budget:
            self._entries[key] = result.result()
            self._room -= size
            while self._room < 0:
                self._room += self._size(self._entries.popitem(last=False)[1])
