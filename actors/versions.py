"""Bring one version of a model to the point where it can serve, or leave nothing of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import anyio
from msgspec.structs import replace

from opstage.actors.device import Services
from opstage.actors.download import download
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.local import LocalExecutor
from opstage.actors.executor.messages import (
    CloseSequence,
    Drain,
    OpenSequence,
    Run,
    sequence_numbers,
)
from opstage.actors.isolation.host.remote import RemoteExecutor
from opstage.actors.loader import AcquireWeights, ReleaseWeights
from opstage.actors.options import LoadOptions
from opstage.actors.sleep.room import Place, Room
from opstage.actors.sleep.sleeper import SetPinned, Sleep, Sleeper, Wake
from opstage.actors.spec import Reading, read_spec
from opstage.actors.static.selection import Selection
from opstage.device.stats import ModelStats
from opstage.errors import InvalidInputError, LoadError, LoadTimeoutError, RunError, is_shortage
from opstage.loader.graph.copy import ModelSource
from opstage.loader.kept import KeptGraph, KeptLibrary
from opstage.loader.libraries.library import key_of
from opstage.loader.libraries.recipe import Library
from opstage.values import Signature, ValueInfo, describe

_CLEAN_UP_SECONDS = 0.25


@dataclass(eq=False)
class Version:
    """An executor that is ready, and what it was made from."""

    executor: Executor
    place: Place
    options: LoadOptions
    libraries: dict[Library, KeptLibrary]
    graph: KeptGraph
    """The next version has the same object, if it was not given a graph."""
    pins: int = 0
    final: ModelStats | None = None
    """Its figures as it retired."""


async def start_version(
    services: Services,
    kernels: Selection,
    room: Room,
    moved: Callable[[], None],
    name: str,
    source: ModelSource | None,
    options: LoadOptions,
    previous: Version | None = None,
    allow_breaking: bool = False,
) -> Version:
    """Load, check and warm up. A cancelled or late load is cleaned up in the background.

    With no source, it has the graph of the previous version.
    """
    supervisor, reading, graph = services.supervisor, None, None
    if source is None:
        assert previous
        source = await supervisor.offload(previous.graph.source)
        graph = previous.graph if previous.graph.has_copy else None
    executor: Executor | None = None
    number, kept = (previous.executor.spec.version + 1, previous.libraries) if previous else (1, {})
    try:
        source = await download(supervisor, source)  # The timeout is for what hangs.
        with anyio.move_on_after(options.timeout):
            reading = await supervisor.offload(
                partial(read_spec, name, number, source, options, kept)
            )
            supervisor.check()
            if options.lazy:
                executor = Sleeper(services, reading.spec, room, kernels, moved)
            else:
                kind = RemoteExecutor if options.isolate else LocalExecutor
                executor = kind(services, reading.spec)
            await supervisor.start(executor)
            try:
                if previous and not allow_breaking:
                    _check_compatible(previous.executor.signature, executor.signature)
                place = await _find_place(executor, room, previous)
                if isinstance(executor, Sleeper):
                    await _warm_up_lazy(executor, options)
                else:
                    await kernels.adopt(executor, name)
                    await _warm_up(executor, options)
                graph = graph or await _keep(reading.graph, services, options)
            except Exception:
                await supervisor.stop(executor)
                raise
            version, executor = _version(executor, place, options, reading, graph), None
            return version
        if executor:  # Its leases usually go at once. What hangs is left to the background.
            with anyio.move_on_after(_CLEAN_UP_SECONDS):
                await supervisor.stop(executor)
        raise LoadTimeoutError(
            f"model {source.label!r} did not load within {options.timeout:g} s; look for a library "
            "or op that hangs as it starts, or raise timeout="
        )
    except Exception as error:
        if isinstance(error, LoadError) or not is_shortage(error):
            raise
        raise LoadError(f"cannot load model {source.label!r}: {error}") from error
    finally:
        if executor:
            supervisor.begin_stop(executor)
            if reading and reading.graph.lease:
                services.loader.tell(ReleaseWeights(reading.graph.lease))
        if reading and reading.unpacked:
            supervisor.in_thread(reading.unpacked.close, patient=True)


async def _keep(graph: KeptGraph, services: Services, options: LoadOptions) -> KeptGraph:
    """A model that has ops may be given others, whatever has become of its file by then."""
    if graph.has_copy:
        return graph
    if options.ops:
        graph.lease = await services.loader.ask(AcquireWeights())
    await services.supervisor.offload(graph.settle)
    return graph


async def _find_place(executor: Executor, room: Room, previous: Version | None) -> Place:
    """A model's size is known only once it has loaded, so others make room for it afterwards."""
    assert executor.weights
    if lazy := isinstance(executor, Sleeper):
        place = executor.place
    else:
        place = Place(executor.label, executor.weights, stays=True)
    place.replaces = previous.place if previous else None
    room.check(place)
    if not lazy:
        executor.on_stopped = partial(room.leave, place)
        await room.enter(place)
        if executor.stopped.is_set():
            room.leave(place)
    return place


async def _warm_up_lazy(sleeper: Sleeper, options: LoadOptions) -> None:
    """A library that is loaded in place is opened now, while it is the one that was checked."""
    if options.warmup or any(bundle.in_place for bundle in sleeper.spec.bundles):
        sleeper.tell(SetPinned(True))
        await _warm_up(await sleeper.ask(Wake()), options)
        sleeper.tell(SetPinned(False))
        await sleeper.ask(Sleep())


def _version(
    executor: Executor, place: Place, options: LoadOptions, reading: Reading, graph: KeptGraph
) -> Version:
    bundles = {key_of(bundle): bundle for bundle in executor.spec.bundles}
    libraries = {
        library: replace(kept, bundle=bundles[key_of(kept.bundle)])
        for library, kept in reading.libraries.items()
    }
    options = options.updated("load", {"ops": [*libraries, *options.classes]})
    return Version(executor, place, options, libraries, graph)


async def _warm_up(executor: Executor, options: LoadOptions) -> None:
    """With state, each is run as the first step of a sequence."""
    for index, inputs in enumerate(options.warmup):
        try:
            if options.state:
                await executor.ask(OpenSequence(number := next(sequence_numbers), {}))
                await executor.ask(Run(inputs, step=(number, 0)))
                executor.tell(CloseSequence(number))
            else:
                await executor.ask(Run(inputs))
        except (InvalidInputError, RunError) as error:
            raise LoadError(f"warm-up {index} of {executor.label} failed: {error}") from error
    if options.warmup and options.batching:
        await executor.ask(Drain())  # They may have begun the trial of its batching.


def _check_compatible(old: Signature, new: Signature) -> None:
    for change in _breaking_changes(old, new):
        raise LoadError(
            f"the new version would break callers: {change}; to swap anyway, pass "
            "allow_breaking=True"
        )


def _breaking_changes(old: Signature, new: Signature) -> Iterator[str]:
    for side, before, after in (
        ("input", old.inputs, new.inputs),
        ("output", old.outputs, new.outputs),
    ):
        now = {info.name: info for info in after}
        for was in before:
            if (info := now.get(was.name)) is None:
                yield f"{side} {was.name!r} is gone, and it has {describe(after)}"
            elif not (_covers(info, was) if side == "input" else _covers(was, info)):
                yield f"{side} {was.name!r} was {was.type} and is now {info.type}"
    required = {info.name for info in old.inputs if not info.optional}
    for info in new.inputs:
        if not info.optional and info.name not in required:
            yield f"input {info.name!r} is now required"


def _covers(wide: ValueInfo, narrow: ValueInfo) -> bool:
    """Whether every value of one type is a value of the other. An unknown rank is trusted."""
    if (wide.kind, wide.element) != (narrow.kind, narrow.element):
        return False
    if wide.item and narrow.item:
        return _covers(wide.item, narrow.item)
    if wide.shape is None or narrow.shape is None:
        return True
    return len(wide.shape) == len(narrow.shape) and all(
        not isinstance(a, int) or a == b for a, b in zip(wide.shape, narrow.shape, strict=True)
    )
