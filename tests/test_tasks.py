import asyncio

import pytest

from smg.tasks import for_ever, run_each


@pytest.mark.parametrize(("count", "at_once", "most"), [(0, None, 0), (1, None, 1), (5, None, 5), (5, 2, 2)])
def test_results_keep_their_order_whichever_ends_first(count, at_once, most):
    running, seen = set(), [0]

    async def work(index):
        running.add(index)
        seen.append(len(running))
        for _ in range(count - index):
            await asyncio.sleep(0)
        running.remove(index)
        return index * 10

    assert asyncio.run(run_each(work, count, at_once)) == [index * 10 for index in range(count)]
    assert max(seen) == most


def test_a_failure_is_raised_bare_once_the_rest_have_ended():
    ended = []

    async def work(index):
        if index == 1:
            raise KeyError(index)
        try:
            await for_ever()
        finally:
            ended.append(index)

    async def run():
        with pytest.raises(KeyError):
            await run_each(work, 4, at_once=2)
        assert ended == [0]

    asyncio.run(run())
