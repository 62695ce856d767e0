"""Pack a model, its libraries and its ops' state into one file."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import anyio

from opstage import _core
from opstage.actors.base.actor import log
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.download import download
from opstage.actors.options import OpSource, sort_ops
from opstage.actors.spec import Source, check_source
from opstage.device.cpus import usable_cpus
from opstage.device.ort.sessions import SessionMaker, open_environment
from opstage.device.resources import free
from opstage.errors import LoadError, LoadTimeoutError
from opstage.loader.files import StrPath
from opstage.loader.graph.copy import ModelSource, open_graph
from opstage.loader.libraries.bundle import RUNTIMES, Bundle, read_bundle
from opstage.loader.libraries.library import open_library
from opstage.loader.libraries.probe import Attempt
from opstage.loader.libraries.recipe import Library, listed_paths
from opstage.loader.ops.registry import BoundNode, Registry
from opstage.loader.packages.inspection import unpacked_needs
from opstage.loader.packages.package import NodeState, distinct, is_package, write_package
from opstage.options import SessionOptions, seconds

TIMEOUT = 600.0


async def pack(
    model: Source,
    *,
    ops: Sequence[OpSource] = (),
    output: StrPath,
    timeout: float | None = TIMEOUT,
) -> Path:
    """Write a package, and return its path. This runs the ops' `prepare` and `serialize`.

    If it fails, is cancelled or passes `timeout`, whatever was at `output` is left as it was.
    """
    source, limit = check_source(model), seconds("timeout", timeout)
    libraries, classes = sort_ops(ops)
    if not isinstance(output, str | os.PathLike):
        raise TypeError(f"output must be a path, got {type(output).__name__}")
    for cls in classes:
        raise LoadError(
            f"op class {cls.__qualname__} is in Python, and a package holds only native code; "
            "write it in C or C++, or ship the model unpacked"
        )
    attempt = Attempt()
    try:
        async with Supervisor() as supervisor:
            source = await download(supervisor, source)
            with anyio.move_on_after(limit):
                await supervisor.offload(partial(_pack, source, libraries, output, attempt))
                return Path(output)
    finally:
        attempt.abandon()
    raise LoadTimeoutError(
        f"model {source.label!r} was not packed within {limit:g} s; look for a library or op that "
        "hangs as it starts or serializes, or raise timeout="
    )


def _pack(source: ModelSource, libraries: list[Library], output: StrPath, attempt: Attempt) -> None:
    if is_package(source.graph):
        raise LoadError(f"model {source.label!r} is a package already; give its .onnx file")
    for path in (path for library in libraries for path in listed_paths(library)):
        if os.path.realpath(path) == os.path.realpath(output):
            raise LoadError(f"the package would overwrite library {path}; choose another output")
    bundles = distinct([read_bundle(library) for library in libraries])
    write_package(output, source, bundles, _states(source, bundles, attempt), attempt.check)
    for bundle in bundles:
        if needs := [name for name in unpacked_needs(bundle) if not RUNTIMES.fullmatch(name)]:
            log.warning(
                "library %r needs %s, which the package does not hold; install that wherever it is "
                "loaded, or pack it too, with Library(deps=[...]) or --deps",
                bundle.name,
                ", ".join(map(repr, needs)),
            )


def _states(model: ModelSource, bundles: list[Bundle], attempt: Attempt) -> dict[str, NodeState]:
    """Set the model up as a load would, and take each node's state."""
    nodes, sessions = list[_core.Node](), list[_core.Session]()
    with ExitStack() as stack:
        environment = stack.enter_context(closing(open_environment(usable_cpus())))
        handles = [stack.enter_context(closing(open_library(b, attempt))).handle for b in bundles]
        registry = Registry(zip(bundles, handles, strict=True), ())
        stack.callback(free, sessions, nodes)
        with registry.explaining(model.label), open_graph(model) as graph:
            registry.check(environment)
            registry.bind(graph, {}, nodes, lambda: attempt.abandoned)
            attempt.check()
            # Only ONNX Runtime knows which ops it has, and which its own kind of library registers.
            libraries = [handle for _, handle in registry.ort_libraries]
            maker = SessionMaker(environment, 1, SessionOptions("none"), False, nodes, libraries)
            try:
                maker.make(graph.serialize(), sessions)
            except _core.Error as error:
                # If it knows the op, another device may have it for these types.
                if error.fault != "not implemented":
                    raise
        stateful = (n for n in registry.nodes if getattr(n.offer.op, "has_state", False))
        return {node.path: _serialize(node) for node in stateful}


def _serialize(node: BoundNode) -> NodeState:
    offer = node.offer
    what = f"op {offer} (node {node.label!r}) of {offer.origin}"
    try:
        data = node.native.serialize()
    except _core.Error as error:
        raise LoadError(f"{what} cannot be serialized: {error}") from None
    if not data:
        raise LoadError(
            f"{what} claims state, and its state is empty; have it serialize at least one byte, "
            "or remove serialize and deserialize"
        )
    return NodeState(offer.domain, offer.name, data)
