"""The set-up and teardown of one library's ops take turns, whichever models they belong to."""

import ctypes
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

import opstage
from tests.ops.compiled import HERE
from tests.support import one_op, until

pytestmark = pytest.mark.trio_only


class Board(ctypes.Structure):
    """As in turns.c."""

    _fields_ = [(name, ctypes.c_int64) for name in ("inside", "overlaps", "steps", "hold")]

    def model(self, name="One"):
        return one_op(name, "-> float32", board=ctypes.addressof(self))


def library(*flags):
    return opstage.build_ops(HERE / "turns.c", flags)


@asynccontextmanager
async def stuck_in_prepare(runtime, name="One"):
    board = Board(hold=1)
    async with anyio.create_task_group() as group:
        group.start_soon(partial(load_and_unload, runtime, board.model(name), ops=[library()]))
        try:
            await until(lambda: board.steps == 1 and board.inside)
            yield
        finally:
            board.hold = 0


async def load_and_unload(runtime, source, **options):
    model = await runtime.load(source, **options)
    assert (await model.run({}))["y"] == 1
    await model.unload()


async def test_no_two_steps_overlap_across_ops_models_runtimes_and_packages(tmp_path):
    board, ops = Board(), [library()]
    package = await opstage.pack(board.model(), ops=ops, output=tmp_path / "first.opstage")
    async with (
        opstage.open_runtime(threads=1) as first,
        opstage.open_runtime(threads=1) as second,
        anyio.create_task_group() as group,
    ):
        for number, runtime in enumerate([first, second] * 3):
            for name in "One", "Other":
                group.start_soon(partial(load_and_unload, runtime, board.model(name), ops=ops))
            group.start_soon(partial(load_and_unload, runtime, package, trust=True))
            output = tmp_path / f"{number}.opstage"
            group.start_soon(partial(opstage.pack, board.model(), ops=ops, output=output))
    assert (board.overlaps, board.steps) == (0, 18 * 3 + 7 * 4)


@pytest.mark.parametrize(
    ("stuck", "name", "flags"),
    [("One", "Safe", ()), ("Safe", "One", ()), ("One", "One", ("-O1",))],
    ids=["a thread-safe op", "behind a thread-safe op", "another library"],
)
async def test_what_needs_no_turn_does_not_wait(stuck, name, flags):
    board, ops = Board(), [library(*flags)]
    async with opstage.open_runtime() as runtime, stuck_in_prepare(runtime, stuck):
        await load_and_unload(runtime, board.model(name), ops=ops, timeout=20)
        assert board.steps == 3


async def test_a_load_behind_a_hung_op_times_out_and_leaves_nothing_waiting(mock_clock):
    async def load():
        with pytest.raises(opstage.LoadTimeoutError):
            await runtime.load(board.model(), name="late", ops=[library()], timeout=0.5)

    board, mock_clock.rate = Board(), 1
    async with opstage.open_runtime() as runtime, stuck_in_prepare(runtime):
        async with runtime.events() as events:
            mock_clock.rate = 0  # Its time starts once it has the library.
            async with anyio.create_task_group() as group:
                group.start_soon(load)
                while [info.leases for info in await runtime.libraries()] != [2]:
                    await anyio.lowlevel.checkpoint()
                mock_clock.rate = 1
            with anyio.fail_after(20):
                async for event in events:
                    if event == opstage.events.ModelUnloaded("late", 1):
                        break
        assert [info.leases for info in await runtime.libraries()] == [1]
    assert board.steps == 0


async def test_a_model_serves_beside_a_hung_op_and_its_teardown_waits_in_quarantine():
    board = Board()
    async with opstage.open_runtime() as other, opstage.open_runtime(shutdown_timeout=0) as runtime:
        model = await runtime.load(board.model(), ops=[library()])
        async with stuck_in_prepare(other):
            assert (await model.run({}))["y"] == 1
            with anyio.fail_after(20):
                await model.unload()
            assert board.steps == 2
        await until(lambda: board.steps == 3 and not board.inside)
