"""Take a private copy of a model: a small graph to read and edit, and its weights in the store."""

import filecmp
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

import msgspec
from onnx import ModelProto, TensorProto

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.files import Content, Reader, Region, open_reader
from opstage.loader.graph.encode import encode
from opstage.loader.graph.hoist import hoist
from opstage.loader.graph.traverse import as_text, op_of, tensors, walk
from opstage.loader.graph.weights import (
    adopt,
    byte_size,
    external_entries,
    is_external,
    location_of,
    point_at,
    set_inline,
)
from opstage.loader.graph.wire import LeftOut, parse_model
from opstage.loader.store.blobs import name_of
from opstage.loader.store.cache import Cache
from opstage.loader.store.store import MissingBlobError, Store, WeightLease

_SMALL_MODEL = 1 << 20
_MOST_NESTED = 1 << 30
"""More bytes in subgraphs than this are hoisted before the optimiser, which then does less."""


class ModelSource(msgspec.Struct, frozen=True):
    """Where a model is."""

    label: str
    """How errors speak of it."""
    graph: Content
    data: Mapping[str, str | Region] | None = None
    """Where each external-data location is. None means beside the graph's path."""


class Graph:
    """A model that no longer depends on the user's files. Made by `open_graph`."""

    def __init__(self, label: str, weights: WeightLease) -> None:
        self.label = label
        self.weights = weights
        self.proto: ModelProto | None = None
        """The graph, whose large tensors are in `weights`. None for the .ort format."""
        self.weight_bytes = 0
        self.small = False
        """Whether it is all in memory, with nothing in the store."""
        self._ort: bytes | str = b""
        """The bytes, or else their blob's name."""

    def digest(self) -> str:
        """Names all of the model as it is now, since each tensor's location names its data."""
        if self.proto is None:
            return self._ort if isinstance(self._ort, str) else name_of([self._ort])
        return name_of(encode(self.proto))

    def stored(self) -> bytes | str:
        """With any edits to `proto`: its bytes if it is small, or else a kept blob's name."""
        if self.proto is None:
            return self._ort
        if self.small:
            return bytes(self.proto.SerializeToString())
        with writing(self.label):
            bring_back(self.weights, self.proto)
            return self.weights.add(list(encode(self.proto)).__iter__)

    def serialize(self) -> bytes | Path | _core.Blob:
        """What ONNX Runtime should load. It would take a file for .ort only by its suffix."""
        if isinstance(stored := self.stored(), bytes):
            return stored
        return self.weights.folder / stored if self.proto else self.weights.map(stored)

    def _copy(self, source: ModelSource, on_read: Callable[[str, Reader], None]) -> None:
        with writing(self.label), open_model(source) as reader:
            on_read("", reader)
            self.small = reader.size <= _SMALL_MODEL
            if is_ort_format(reader.head()):
                self.weight_bytes, blocks = reader.size, partial(reader.blocks, 0, reader.size)
                self._ort = b"".join(blocks()) if self.small else self.weights.add(blocks)
                return
            self.proto, left_out = parse_model(reader, whole=self.small)
            self.proto.ClearField("training_info")
            for value in (*self.proto.graph.input, *self.proto.graph.output):
                as_text(value.name)
            for location, stored in _by_location(source, self.proto).items():
                with open_data(source, location) as data:
                    on_read(location, data)
                    adopt(self.weights, stored, data)
                self.small &= not any(map(is_external, stored))
            store_left_out(self.weights, self.proto, left_out)
        self.weight_bytes = sum(byte_size(tensor) for tensor, _ in tensors(self.proto))


def bring_back(weights: WeightLease, proto: ModelProto) -> None:
    """Put back in the graph each tensor that is not a weight of the main graph.

    Kernels read their attributes with no idea of where the model's file is. And ONNX refuses a
    subgraph's tensor if its file has several names, as those in the store do.
    """
    if sum(map(byte_size, _nested(proto))) > _MOST_NESTED:
        hoist(proto)
    for tensor in _nested(proto):
        set_inline(tensor, weights.read(location_of(tensor)).tobytes())


def _nested(proto: ModelProto) -> list[TensorProto]:
    constants = (node for node in proto.graph.node if op_of(node) == ("", "Constant"))
    main = [*proto.graph.initializer, *(a.t for node in constants for a in node.attribute)]
    ids = set(map(id, main))
    return [tensor for tensor, _ in tensors(proto) if is_external(tensor) and id(tensor) not in ids]


def store_left_out(weights: WeightLease, proto: ModelProto, left_out: Iterable[LeftOut]) -> None:
    """Give each of these tensors its data, in the store if it can be there."""
    is_read = _read_by_shape_inference(proto)
    for tensor, blocks in left_out:
        if is_read(tensor):
            set_inline(tensor, b"".join(blocks()))
        else:
            name = weights.add(blocks)
            point_at(tensor, name, (weights.folder / name).stat().st_size)


@contextmanager
def writing(label: str) -> Iterator[None]:
    """In the block, a failure of the store's folder becomes a `LoadError`."""
    try:
        yield
    except MissingBlobError as error:
        raise LoadError(f"cannot load model {label!r}: {error}; load it again") from error
    except OSError as error:
        raise LoadError(
            f"cannot write the private copy of model {label!r}: {error}; "
            "set TMPDIR to a writable folder with room for it"
        ) from error


@contextmanager
def open_graph(
    source: ModelSource,
    weights: WeightLease | None = None,
    on_read: Callable[[str, Reader], None] = lambda *_: None,
) -> Iterator[Graph]:
    """Check and copy a model. Its own files are not touched again once the block is entered.

    Its weights stay in the lease, if one is given. Otherwise they last as long as the block.
    `on_read` gets each file before it is read, with its location, or "" for the model's own.
    """
    graph = Graph(source.label, weights or WeightLease(Store(Cache(None))))
    try:
        graph._copy(source, on_read)
        yield graph
    except UnicodeDecodeError as error:  # Protobuf reads such a name, but will not write it.
        raise LoadError(
            f"model {source.label!r} has a name that is not UTF-8, {error.object[:80]!r}; "
            "copy or export it again"
        ) from error
    finally:
        if weights is None:
            graph.weights.release()


def stored_copy(source: ModelSource, weights: WeightLease) -> ModelSource:
    """The model in files that the lease keeps."""
    with open_graph(source, weights) as graph:
        weights.own_size = graph.weight_bytes
        if isinstance(stored := graph.stored(), bytes):
            return ModelSource(source.label, stored, {})
        paths = {name: str(weights.folder / name) for name in weights.kept}
        return ModelSource(source.label, paths[stored], paths)


def read_skeleton(source: ModelSource) -> ModelProto | None:
    """The graph alone, to look at: no large tensor has its data. None for the .ort format."""
    with open_model(source) as reader:
        return None if is_ort_format(reader.head()) else parse_model(reader, whole=False)[0]


def data_locations(source: ModelSource) -> list[str]:
    """The external-data locations that the model uses."""
    proto = read_skeleton(source)
    return sorted(_by_location(source, proto)) if proto else []


def external_files(
    source: ModelSource, on_path: Callable[[str], None] = lambda _: None
) -> dict[str, str | Region]:
    """Where each external-data location that the model uses is. `on_path` sees each path first."""
    files = {location: _locate(source, location) for location in data_locations(source)}
    for location, path in files.items():
        if isinstance(path, str):
            on_path(path)
        with open_data(source, location):
            pass
    return files


def is_ort_format(head: bytes) -> bool:
    """Whether these first bytes are a flatbuffer's small root offset, then ONNX Runtime's mark."""
    return head[2:8] == b"\0\0ORTM"


def is_safe_location(location: str) -> bool:
    """Whether a path names something inside the folder that it is relative to."""
    path = PurePosixPath(location)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in location)


@contextmanager
def open_model(source: ModelSource) -> Iterator[Reader]:
    with open_reader(f"model {source.label!r}", source.graph) as reader:
        if not reader.size:
            raise LoadError(f"{reader.name} is empty; copy or export it again")
        if what := reader.other_format():
            raise LoadError(f"{reader.name} is {what}")
        yield reader


@contextmanager
def open_data(source: ModelSource, location: str) -> Iterator[Reader]:
    name = f"external data {location!r} of model {source.label!r}"
    with open_reader(name, _locate(source, location)) as reader:
        yield reader


def _read_by_shape_inference(model: ModelProto) -> Callable[[TensorProto], bool]:
    """Whether a large tensor must stay in the graph: shape inference cannot read external data.

    It reads vectors of sizes, axes and pads. They are told by their type and not by the node that
    takes them, which changes as ONNX Runtime inlines functions and removes nodes. Before opset 11
    it also reads the indices of OneHot, which have any type and rank.
    """
    bodies = [(model.opset_import, model.graph.node)]
    bodies += ((function.opset_import, function.node) for function in model.functions)
    for opsets, nodes in bodies:
        old = any(opset.domain in ("", "ai.onnx") and opset.version < 11 for opset in opsets)
        if old and any(op_of(node) == ("", "OneHot") for _, node in walk(nodes)):
            return lambda _: True
    integers = TensorProto.INT32, TensorProto.INT64
    return lambda tensor: len(tensor.dims) == 1 and tensor.data_type in integers


def _by_location(source: ModelSource, proto: ModelProto) -> dict[str, list[TensorProto]]:
    found: dict[str, list[TensorProto]] = {}
    for tensor, _ in tensors(proto):
        if is_external(tensor):
            location = external_entries(tensor).get("location", "")
            # Protobuf gives bytes for a string that is not UTF-8.
            if not isinstance(location, str) or not is_safe_location(location):
                raise LoadError(
                    f"model {source.label!r} keeps tensor {tensor.name!r} at {location!r}, which "
                    "is outside its folder; a location must be a relative path without '..'"
                )
            found.setdefault(location, []).append(tensor)
    return found


def _locate(source: ModelSource, location: str) -> str | Region:
    if source.data is not None:
        if location not in source.data:
            raise LoadError(f"external data {location!r} of model {source.label!r} is missing")
        return source.data[location]
    if not isinstance(source.graph, str):
        raise LoadError(
            f"model {source.label!r} was given as bytes, but has external data in {location!r}; "
            "load it by its path"
        )
    # A link such as `current.onnx -> v2/model.onnx` has its data beside the target. A hub cache
    # links each file to a blob with another name, so there the data is beside the link.
    graph = Path(source.graph).absolute()
    near, far = (str(path.parent / location) for path in (graph, graph.resolve()))
    if not os.path.exists(far):
        return near
    if os.path.exists(near) and not _same(near, far):
        raise LoadError(
            f"model {source.label!r} is a link, and its external data could be {near!r} or "
            f"{far!r}, which differ; load the link's target, or put a copy in the link's place"
        )
    return far


def _same(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other) or filecmp.cmp(one, other, shallow=False)
    return False
