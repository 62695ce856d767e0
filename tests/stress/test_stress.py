"""A short stress run, and proof that each of its checks notices a fault put into the runtime."""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import opstage
from bench import stress
from bench.stress_models import Pantry
from opstage import events
from opstage.actors.executor.local import LocalExecutor
from opstage.actors.executor.messages import Run
from opstage.actors.executor.sequences import Sequences
from opstage.actors.loader import Loader, ReleaseLease
from opstage.actors.static.selection import Selection
from opstage.device.resources import Resources
from opstage.loader.libraries.library import OpenLibrary
from tests.support import scale_library

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pantry(tmp_path_factory):
    return Pantry(tmp_path_factory.mktemp("stress"))


async def test_a_short_run_finds_no_fault(pantry):
    run = stress.Stress(pantry, seed=0, size=stress.QUICK)
    await run.perform()
    assert run.faults == []
    assert len(run.ends) == stress.QUICK
    assert all(run.outcomes[kind]["done"] for kind in ("run", "pin", "http", "load", "swap"))
    assert run.outcomes["cancel"]["cancelled"] and run.outcomes["fail"]["failed"]
    assert all(run.outcomes[kind]["done"] for kind in ("doze", "doze_in_sequence", "prune"))
    assert run.outcomes["converse"]["done"] and run.outcomes["swap_talker"]["done"]
    assert run.order.seen[events.ModelSlept]
    assert run.order.seen[events.WorkerDied] and run.order.seen[events.StreamDestroyed]


def test_the_seed_fixes_the_operations():
    first, again, other = (list(stress.deck(seed, 2000, stress.MIX)) for seed in (1, 1, 2))
    assert first == again != other
    assert {kind for kind, _ in first} == {"run", *stress.MIX}


def after(patch, owner, name, effect):
    """Call `effect` with each result of an async method."""
    original = getattr(owner, name)

    async def wrapped(*args, **options):
        effect(result := await original(*args, **options))
        return result

    patch.setattr(owner, name, wrapped)


def a_swap_keeps_the_old_ops(patch, _):
    swap = opstage.Model.swap

    def forgetful(model, source, ops, **options):
        return swap(model, source, **options)

    patch.setattr(opstage.Model, "swap", forgetful)


def requests_get_each_others_inputs(patch, _):
    run, first = opstage.PinnedModel.run, {}

    def mixed(model, inputs, **options):
        return run(model, first.setdefault(inputs["x"].shape, inputs), **options)

    patch.setattr(opstage.PinnedModel, "run", mixed)


def a_sequence_inherits_anothers_state(patch, _):
    patch.setattr("opstage.sequence.sequence_numbers", itertools.repeat(0))
    patch.setattr(Sequences, "close", lambda *_: None)
    opened = Sequences._try_open
    patch.setattr(Sequences, "_try_open", lambda own, ask: bool(own._open) or opened(own, ask))


def a_reselect_changes_nothing(patch, _):
    async def adopt(selection, executor, name):
        pass

    patch.setattr(Selection, "adopt", adopt)


def an_ask_is_dropped(patch, _):
    patch.setattr(stress, "PATIENCE", 0.5)
    patch.setitem(LocalExecutor._handlers, Run, lambda *_: None)


def a_model_refuses_for_no_reason(patch, _):
    patch.setitem(LocalExecutor._handlers, Run, lambda _, __, reply: reply.abandon())


def streams_are_not_synchronized(patch, _):
    end = Resources._end_stream

    def hasty(engine, stream, report):
        end(engine, stream, lambda step, *rest: step == "synchronize" or report(step, *rest))

    patch.setattr(Resources, "_end_stream", hasty)


def main_streams_end_first(patch, _):
    end = Resources._end_stream

    def backwards(engine, stream, report):
        if stream.key is None:
            for each in stream, *engine.core.attached_streams() * (stream.id == first(engine)):
                end(engine, each, report)

    def first(engine):
        return engine.core.main_streams()[0].id

    patch.setattr(Resources, "_end_stream", backwards)


def shutdowns_never_finish(patch, _):
    async def release(executor, resources):
        executor.released.set()

    patch.setattr(LocalExecutor, "_release", release)


def leases_are_kept(patch, _):
    patch.setitem(Loader._handlers, ReleaseLease, lambda _, __, reply: reply.resolve(None))


def libraries_stay_open(patch, stack):
    """One of them is new, since an earlier test may have left all the others in the process."""
    load, close = opstage.Runtime.load, OpenLibrary.close
    unique = Path(stack.enter_context(tempfile.TemporaryDirectory()), "unique.so")
    unique.write_bytes(Path(scale_library()).read_bytes() + os.urandom(16))

    def with_another(runtime, source, ops=(), **options):
        return load(runtime, source, ops=[*ops, unique], **options)

    patch.setattr(opstage.Runtime, "load", with_another)
    patch.setattr(OpenLibrary, "close", lambda held, _: stack.callback(close, held) and None)


def outputs_are_kept(patch, _):
    after(patch, opstage.PinnedModel, "run", [].append)


def a_load_opens_a_file(patch, stack):
    after(patch, opstage.Runtime, "load", lambda _: stack.enter_context(open(os.devnull)))  # noqa: SIM115


def a_load_starts_a_thread(patch, stack):
    stack.callback((done := threading.Event()).set)
    after(patch, opstage.Runtime, "load", lambda _: threading.Thread(target=done.wait).start())


def a_load_starts_a_process(patch, stack):
    after(patch, opstage.Runtime, "load", lambda _: stack.enter_context(subprocess.Popen("true")))


def a_task_fails(patch, _):
    after(patch, opstage.Runtime, "load", lambda _: logging.getLogger("opstage").error("it failed"))


SABOTAGE = {
    a_swap_keeps_the_old_ops: "wrong answer",
    requests_get_each_others_inputs: "wrong answer",
    a_sequence_inherits_anothers_state: "wrong answer",
    a_reselect_changes_nothing: "wrong answer",
    an_ask_is_dropped: "hang",
    a_model_refuses_for_no_reason: "unexpected error",
    streams_are_not_synchronized: "order",
    main_streams_end_first: "order",
    shutdowns_never_finish: "leaked streams",
    leases_are_kept: "leaked leases",
    libraries_stay_open: "leaked mappings",
    outputs_are_kept: "leaked bytes",
    a_load_opens_a_file: "leaked descriptors",
    a_load_starts_a_thread: "leaked threads",
    a_load_starts_a_process: "leaked processes",
    a_task_fails: "trouble",
}


@pytest.mark.slow
@pytest.mark.trio_only
@pytest.mark.parametrize("sabotage", SABOTAGE, ids=lambda sabotage: sabotage.__name__)
async def test_each_check_can_fail(sabotage, pantry, monkeypatch):
    """With one caller, the seed fixes all that happens."""
    monkeypatch.setattr(stress, "LINGER", 0.3)
    monkeypatch.setattr(stress, "MAX_FAULTS", 3)
    monkeypatch.setattr("bench.stress_operations.ISOLATED", 0)
    monkeypatch.setattr("bench.stress_operations.ABANDONED", 0)
    run = stress.Stress(pantry, 0, 600, callers=1, mix={"swap": (0, 12), "reselect": (0, 4)})
    with ExitStack() as stack:
        sabotage(monkeypatch, stack)
        await run.perform()
    assert SABOTAGE[sabotage] in {kind for kind, _ in run.faults}


@pytest.mark.slow
def test_the_command_reports_and_draws_a_plot(tmp_path):
    plot = tmp_path / "new" / "plot.png"
    command = [sys.executable, "-m", "bench", "stress", "--quick", "--loop=trio", f"--plot={plot}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("No wrong answer, hang or leak") == 1
    assert plot.read_bytes().startswith(b"\x89PNG")
