"""A whole runtime, under any order of calls, each perhaps cancelled at any turn of the loop.

Graphs run on the core's own threads, so when a run ends is the one thing that no seed fixes.
"""

import gc
import itertools
from functools import cache

import pytest
import trio
from hypothesis import strategies as st

import opstage
from bench import stress_checks
from bench.stress_models import (
    BALLAST,
    BATCHING,
    BUILDS,
    PACKED,
    PYTHON,
    SOURCE,
    Mode,
    Sign,
    graph,
    rows,
    with_ballast,
)
from opstage.actors.base.actor import MAX_RESTARTS, Message
from tests.properties.simulation import for_all, play, scripts, threads_as_tasks, turns

RECIPES = st.fixed_dictionaries(
    {
        "signature": st.sampled_from([*BUILDS, PYTHON]),
        "batching": st.sampled_from([None, opstage.Batching(max_size=2)]),
        "lazy": st.booleans(),
        "max_queue": st.sampled_from([1, 1024]),
        "warmup": st.sampled_from([None, None, Mode.BACKGROUND, Mode.FAIL]),
    }
)
REQUESTS = st.tuples(st.sampled_from([*Mode][: Mode.CRASH]), st.integers(1, 3))
CALLS = st.one_of(
    st.tuples(st.sampled_from(["burst", "pinned"]), st.lists(REQUESTS, min_size=1, max_size=5)),
    st.tuples(st.sampled_from(["swap", "swap", "load"]), RECIPES),
    st.tuples(st.sampled_from(["unload", "stats"]), st.none()),
)
FAILURES = st.tuples(st.just("fail"), st.sampled_from(["executor", "loader", "device"]))
DELAYS = st.lists(st.tuples(st.just(0), st.integers(0, 6)), min_size=1, max_size=4)


@pytest.fixture(scope="module", autouse=True)
def _no_old_garbage():
    """An asyncio task that an earlier test dropped logs an error when it is collected."""
    gc.collect()


def plans(calls):
    """A step is the turns before it, its model, its call, and the turns until it is cancelled."""
    patience = st.none() | st.integers(0, 40)
    return scripts(st.tuples(st.integers(0, 20), st.integers(0, 2), calls, patience))


@cache
def op(signature):
    return Sign if signature == PYTHON else opstage.build_ops(SOURCE, [f"-DBUILD={signature}"])


class Unknown(Message[None], frozen=True):
    """No actor has a handler for this, so it is a failure of the one that gets it."""


class Scene:
    def __init__(self, runtime):
        self.runtime, self.models, self.faults = runtime, [], []
        self.order = stress_checks.Order(lambda *fault: self.faults.append(fault))
        self.disturbed = False
        """Whether an actor has failed or the runtime is closing, so any call may be refused."""
        self._unloaded, self._answered, self._signatures = set(), {}, {}
        self._numbers = itertools.count(1)

    async def perform(self, pause, index, call, patience):
        async def give_up():
            await turns(patience)
            nursery.cancel_scope.cancel()

        await turns(pause)
        model = self.models[index % len(self.models)]
        async with trio.open_nursery() as nursery:
            if patience is not None:
                nursery.start_soon(give_up)
            await self._unless_closed(getattr(self, call[0]), model, call[1])
            nursery.cancel_scope.cancel()

    async def load(self, _, recipe):
        name = f"m{next(self._numbers)}"
        if model := await self._deploy(self.runtime.load, recipe, lambda: (name, 1), name=name):
            self.models.append(model)

    async def swap(self, model, recipe):
        await self._deploy(model.swap, recipe, lambda: (model.name, model.version + 1))

    async def burst(self, model, requests):
        async with trio.open_nursery() as nursery:
            for request in requests:
                nursery.start_soon(self._unless_closed, self.run, model, request)

    async def pinned(self, model, requests):
        async with model.pin() as pinned:
            for request in requests:
                await self.run(pinned, request)

    async def run(self, model, request):
        mode, count = request
        x, version = rows(10 * next(self._numbers), count, mode), model.version
        try:
            outputs = await model.run({"x": x})
        except opstage.RunError as error:
            assert mode is Mode.FAIL and "asked to fail" in str(error)
            return
        serial = self._answered.setdefault((model.name, version), outputs["y"][0, 2])
        assert mode is not Mode.FAIL and outputs.version == version
        assert outputs["y"].tolist() == [[t, self._signatures[serial], serial, 0] for t in x[:, 0]]

    async def unload(self, model, _):
        self._unloaded.add(model.name)
        await model.unload()

    async def stats(self, model, _):
        await model.stats()

    async def fail(self, model, actor):
        self.disturbed = True
        services = self.runtime._services
        (model._executor if actor == "executor" else getattr(services, actor)).tell(Unknown())

    async def end(self):
        """Each model has no request left and still answers. Once they are gone, nothing remains."""

        async def requests():
            stats = await model.stats()
            return {"requests": stats.queue_depth + stats.running}

        async def remains():
            memory = await self.runtime.memory_stats()
            return {
                "leases": await self.runtime.libraries(),
                "bytes": memory.allocated_bytes + memory.weight_bytes,
                "room": self.runtime.resident_bytes,
                "streams": self.order.unfinished(),
            }

        assert {*self.runtime} == {model.name for model in self.models} - self._unloaded
        for model in [self.runtime[name] for name in self.runtime]:
            await stress_checks.drains(requests, self.order.fault, 10)
            await self.run(model, (Mode.PLAIN, 1))
            await model.unload()
        await stress_checks.drains(remains, self.order.fault, 10)

    async def _deploy(self, call, recipe, key, **options):
        serial, warmup = next(self._numbers), recipe["warmup"]
        options |= recipe | {"warmup": warmup and {"x": rows(0, 1, warmup)}}
        signature = options.pop("signature")
        source, mark = graph(serial), signature
        if recipe["lazy"]:  # There is room for one of these, and its op wakes from what it saved.
            source, mark = with_ballast(source), signature + PACKED * (signature != PYTHON)
            options["batching"] = BATCHING
            self.order.lazy.add(key()[0])
        if warmup is not Mode.FAIL:
            self._signatures[serial] = mark
        try:
            result = await call(source, ops=[op(signature)], **options)
        except BaseException as error:
            self.order.shared.add(key())
            if warmup is Mode.FAIL and isinstance(error, opstage.LoadError):
                return None
            raise
        assert warmup is not Mode.FAIL
        return result

    async def _unless_closed(self, call, model, argument):
        try:
            await call(model, argument)
        except opstage.ClosedError:
            if not (self.disturbed or (model.name in self._unloaded and call != self.load)):
                raise


async def rehearse(first, plan, delays, threads, close_after=None):
    """Play the plan, and close the runtime after it or in the middle. Returns the faults."""
    options = first | {"warmup": None}
    for signature in BUILDS:
        op(signature)
    with threads_as_tasks(turns, delays), trio.fail_after(60):
        async with trio.open_nursery() as outside:  # noqa: SIM117
            async with opstage.open_runtime(
                threads=threads, shutdown_timeout=20, weight_limit=BALLAST * 3 // 2
            ) as runtime:
                scene = Scene(runtime)
                await outside.start(follow, scene)
                for _ in range(3 if first["lazy"] else 1):  # Lazy ones must take turns.
                    await scene.load(None, options)
                if close_after is None:
                    await play(plan, scene.perform)
                    await scene.end()
                else:
                    outside.start_soon(play, plan, scene.perform)
                    await turns(close_after)
                    scene.disturbed = True
    assert scene.order.unfinished() == []
    return scene.faults


async def follow(scene, task_status):
    async with scene.runtime.events() as events:
        task_status.started()
        await scene.order.follow(events)


def for_all_scenes(examples, plan, **more):
    threads = st.integers(1, 2)
    return for_all(
        examples, False, first=RECIPES, plan=plan, delays=DELAYS, threads=threads, **more
    )


@for_all_scenes(40, plans(CALLS))
async def test_answers_fit_their_version_shutdowns_keep_their_order_and_nothing_remains(**scene):
    errors = []
    with stress_checks.logged_errors(lambda *error: errors.append(error)):
        assert await rehearse(**scene) == []
    assert errors == []


@for_all_scenes(40, plans(CALLS), close_after=st.integers(0, 80))
async def test_a_close_in_the_middle_ends_every_call_and_every_model(**scene):
    errors = []
    with stress_checks.logged_errors(lambda *error: errors.append(error)):
        assert await rehearse(**scene) == []
    assert errors == []


def few_failures(plan):
    return sum(call[0] == "fail" for script in plan for _, _, call, _ in script) <= MAX_RESTARTS


@for_all_scenes(40, plans(CALLS | FAILURES).filter(few_failures))
async def test_actors_that_fail_within_their_budget_serve_again_and_leak_nothing(**scene):
    assert [fault for fault in await rehearse(**scene) if "ActorFailed" not in str(fault)] == []


@pytest.mark.trio_only
async def test_a_loader_that_fails_at_any_turn_of_an_unload_lets_it_finish():
    first = {"signature": 1, "batching": None, "max_queue": 1, "lazy": False}
    for pause in range(4, 40):
        plan = [[(4, 0, ("unload", None), None)], [(pause, 0, ("fail", "loader"), None)]]
        faults = await rehearse(first, plan, [(0, 6), (0, 2)], 1)
        assert [fault for fault in faults if "ActorFailed" not in str(fault)] == []
