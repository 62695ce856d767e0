"""Put one model in front of another."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import overload

from onnx import ModelProto

from opstage.actors.spec import Source, check_source
from opstage.errors import LoadError
from opstage.loader.files import StrPath, atomically
from opstage.loader.graph.copy import bring_back, open_graph
from opstage.loader.graph.encode import encode
from opstage.loader.graph.join import join
from opstage.loader.graph.opsets import reconcile
from opstage.loader.graph.traverse import tensors
from opstage.loader.graph.weights import byte_size, is_external, location_of, point_at, set_inline
from opstage.loader.hub import fetch
from opstage.loader.packages.package import is_package
from opstage.loader.store.cache import Cache
from opstage.loader.store.store import Store, WeightLease

_ONE_FILE = 2_000_000_000
"""The most bytes of weights that leave room for a graph within protobuf's 2 GiB."""
_PAGE = 4096


@overload
def join_models(
    first: Source, second: Source, connect: Mapping[str, str] | None = None
) -> bytes: ...
@overload
def join_models(
    first: Source, second: Source, connect: Mapping[str, str] | None = None, *, output: StrPath
) -> Path: ...
def join_models(
    first: Source,
    second: Source,
    connect: Mapping[str, str] | None = None,
    *,
    output: StrPath | None = None,
) -> bytes | Path:
    """One model that runs `first` and then `second`: its bytes, or `output` once it is written.

    `connect` maps outputs of the first to inputs of the second. By default they are paired by name,
    or else the only output feeds the only input. The rest stay inputs and outputs. Blocks.
    """
    if not isinstance(connect, Mapping | None):
        raise TypeError(f"connect maps outputs' names to inputs' names, not {connect!r}")
    if not isinstance(output, str | os.PathLike | None):
        raise TypeError(f"output must be a path, got {type(output).__name__}")
    with ExitStack() as stack:
        stack.callback((weights := WeightLease(Store(Cache(None)))).release)
        both = []
        for source in map(fetch, [check_source(first), check_source(second)]):
            if is_package(source.graph):
                raise LoadError(f"model {source.label!r} is a package; join its .onnx file")
            both.append(graph := stack.enter_context(open_graph(source, weights)))
            if graph.proto is None:
                raise LoadError(
                    f"model {source.label!r} is in the .ort format; join its .onnx file"
                )
        reconcile(*both)
        assert both[0].proto and both[1].proto
        model = join(both[0].proto, both[1].proto, connect)
        if sum(graph.weight_bytes for graph in both) <= _ONE_FILE:
            for tensor in [tensor for tensor, _ in tensors(model) if is_external(tensor)]:
                set_inline(tensor, weights.read(location_of(tensor)).tobytes())
            if output is None:
                return b"".join(encode(model))
        elif output is None:
            raise ValueError("the weights pass 2 GB, which needs a file of its own; give output=")
        with atomically(output) as file:
            _write_data(model, weights, Path(f"{os.fspath(output)}.data"))
            file.writelines(encode(model))
    return Path(output)


def _write_data(model: ModelProto, weights: WeightLease, path: Path) -> None:
    """Move the tensors that are still in the store, if there are any, to this file."""
    bring_back(weights, model)
    if not (stored := [tensor for tensor, _ in tensors(model) if is_external(tensor)]):
        return
    offsets: dict[str, int] = {}
    with atomically(path) as file:
        for tensor in stored:
            if (name := location_of(tensor)) not in offsets:
                offsets[name] = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
                file.write(weights.read(name).data)
            point_at(tensor, path.name, byte_size(tensor))
            tensor.external_data.add(key="offset", value=str(offsets[name]))
