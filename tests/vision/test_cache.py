import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from smg.vision.cache import PixelCache, SharedWork


class Bench:
    """A cache over one thread, whose work is recorded and can be held up."""

    def __init__(self, budget=None):
        self.cache = SharedWork() if budget is None else PixelCache(budget, len)
        self.thread = ThreadPoolExecutor(1)
        self.made, self.go = [], threading.Event()

    def get(self, key):
        return asyncio.create_task(self.cache.get(key, self.thread, lambda: self.make(key)))

    def make(self, key):
        assert self.go.wait(10)
        self.made.append(key)
        if key == "bad":
            raise KeyError(key)
        return key.encode()


def test_the_least_recently_used_leave_first():
    async def run():
        (bench := Bench(4)).go.set()
        for key in ["aa", "bb", "aa", "cc", "too large", "aa", "cc", "bb", "too large"]:
            assert await bench.get(key) == key.encode()
        assert bench.made == ["aa", "bb", "cc", "too large", "bb", "too large"]

    asyncio.run(run())


@pytest.mark.parametrize("budget", [None, 0])
def test_callers_share_work_and_one_may_leave(budget):
    async def run():
        bench = Bench(budget)
        _, first, second, third = (bench.get(key) for key in ["busy", "a", "a", "a"])
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        bench.go.set()
        assert await second is await third and bench.made == ["busy", "a"]
        assert await bench.get("a") == b"a" and bench.made == ["busy", "a", "a"]

    asyncio.run(run())


def test_work_that_nobody_waits_for_is_dropped():
    async def run():
        bench = Bench(100)
        _, abandoned = bench.get("busy"), bench.get("a")
        await asyncio.sleep(0)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        bench.go.set()
        await bench.get("b")
        assert await bench.get("a") == b"a" and bench.made == ["busy", "b", "a"]

    asyncio.run(run())


def test_a_failure_is_not_kept():
    async def run():
        (bench := Bench(100)).go.set()
        for _ in range(2):
            with pytest.raises(KeyError):
                await bench.get("bad")
        assert bench.made == ["bad", "bad"]

    asyncio.run(run())
