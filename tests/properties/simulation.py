"""Leave to Hypothesis what is otherwise chance: the order of tasks, and when threads finish."""

import itertools
import os
from functools import partial
from unittest import mock

import trio
import trio.testing
from hypothesis import HealthCheck, Phase, given
from hypothesis import strategies as st

from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from tests.seeded import seeded


def for_all(examples, virtual_time=True, **strategies):
    """Make a test of an async function. Each example is a `trio.run` with a seed of its own.

    pytest-trio registers the scheduler's generator with Hypothesis, and `random_module` seeds it.
    With `DEPTH=N` in the environment, it tries new examples, and N times as many.
    """
    depth = int(os.environ.get("DEPTH", 0))

    def decorate(function):
        @seeded(
            examples * (depth or 1),
            derandomize=not depth,
            # With real threads a failure may not recur, so it cannot be shrunk.
            phases=[Phase.generate, Phase.shrink] if virtual_time else [Phase.generate],
            suppress_health_check=[HealthCheck.too_slow],
        )
        @given(seed=st.random_module(), case=st.fixed_dictionaries(strategies))
        def test(seed, case):
            clock = trio.testing.MockClock(autojump_threshold=0) if virtual_time else None
            trio.run(partial(function, **case), clock=clock)

        return test

    return decorate


def scripts(step, tasks=5, steps=6):
    """A list of steps for each of several tasks."""
    return st.lists(st.lists(step, min_size=1, max_size=steps), min_size=2, max_size=tasks)


async def play(scripts, perform):
    async def task(script):
        for step in script:
            await perform(*step)

    async with trio.open_nursery() as nursery:
        for script in scripts:
            nursery.start_soon(task, script)


async def turns(count):
    for _ in range(count):
        await trio.lowlevel.checkpoint()


def threads_as_tasks(wait, delays):
    """A runtime's blocking work runs on the loop, and each waits the next of `delays`, which are
    pairs: before it runs, and before it reports."""
    delays = itertools.cycle(delays)

    def in_thread(supervisor, function, reply=None, patient=False):
        answer = reply or Reply()

        async def run(before, after):
            await wait(before)
            try:
                report = partial(answer.resolve, function())
            except Exception as error:
                report = partial(answer.reject, error)
            await wait(after)
            supervisor.wakeup.post(report)

        supervisor.spawn(run, *next(delays))
        return answer

    return mock.patch.object(Supervisor, "in_thread", in_thread)
