"""Take a private copy of a model: a small graph to read and edit, and a file of weights."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec
from onnx import ModelProto, TensorProto

from opstage.errors import LoadError
from opstage.loader.files import Reader, open_reader, scratch_folder
from opstage.loader.graph.encode import encode
from opstage.loader.graph.traverse import as_text, op_of, tensors, walk
from opstage.loader.graph.weights import (
    WeightFile,
    byte_size,
    external_entries,
    is_external,
    point_at,
    set_inline,
)
from opstage.loader.graph.wire import parse_model

_SMALL_MODEL = 1 << 20


class ModelSource(msgspec.Struct, frozen=True):
    """Where a model is."""

    label: str
    """How errors speak of it."""
    graph: str | bytes
    """A path, or the bytes."""
    data: dict[str, str] | None = None
    """A readable path for each external-data location. None means beside the graph's path."""
    scratch: str | None = None
    """Where to make the private copy, if not in the temporary folder."""


class Graph:
    """A model that no longer depends on the user's files. Made by `open_graph`."""

    def __init__(self, label: str, scratch: str | None = None) -> None:
        self.label = label
        self._scratch = scratch
        self.proto: ModelProto | None = None
        """The graph, whose large tensors are in `weights`. None for the .ort format."""
        self.weight_bytes = 0
        self.weights = WeightFile(lambda: self.folder)
        self._small = False
        self._ort: bytes | Path = b""
        self._files = ExitStack()

    @cached_property
    def folder(self) -> Path:
        """A private folder, made on first use and deleted when the graph is closed."""
        with self._writing():
            return self._files.enter_context(scratch_folder(self._scratch))

    def serialize(self) -> bytes | Path:
        """What ONNX Runtime should load, with any edits to `proto`."""
        if self.proto is None:
            return self._ort
        if self.weights.exists:
            for tensor, is_weight in tensors(self.proto):
                # Kernels read their attributes with no idea of where the model's file is.
                if is_external(tensor) and not is_weight:
                    self.weights.bring_back(tensor)
        if self._small and not self.weights.exists:
            return bytes(self.proto.SerializeToString())
        path = self.folder / "graph.onnx"
        with self._writing(), path.open("wb") as file:
            file.writelines(encode(self.proto))
        return path

    def _copy(self, source: ModelSource) -> None:
        with self._writing(), _open_model(source) as reader:
            self._small = reader.size <= _SMALL_MODEL
            if is_ort_format(reader.head()):
                self._copy_ort(reader)
                return
            self.proto, left_out = parse_model(reader, whole=self._small)
            self.proto.ClearField("training_info")
            for value in (*self.proto.graph.input, *self.proto.graph.output):
                as_text(value.name)
            for location, stored in _by_location(source, self.proto).items():
                with _open_data(source, location, _locate(source, location)) as data:
                    self.weights.adopt(stored, data)
            is_read = _read_by_shape_inference(self.proto)
            for tensor, blocks in left_out:
                if is_read(tensor):
                    set_inline(tensor, b"".join(blocks))
                else:
                    point_at(tensor, self.weights.append(blocks))
        self.weight_bytes = sum(byte_size(tensor) for tensor, _ in tensors(self.proto))

    def _copy_ort(self, reader: Reader) -> None:
        self.weight_bytes = reader.size
        if self._small:
            self._ort = reader.read(0, reader.size)
            return
        self._ort = self.folder / "graph.ort"  # ONNX Runtime tells a file's format by its suffix.
        with self._ort.open("xb") as file:
            file.writelines(reader.blocks(0, reader.size))

    def _close(self) -> None:
        with suppress(OSError):  # A full disk, which has been reported.
            self.weights.close()
        self._files.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LoadError(
                f"cannot write the private copy of model {self.label!r}: {error}; "
                "set TMPDIR to a writable folder with room for it"
            ) from error


@contextmanager
def open_graph(source: ModelSource) -> Iterator[Graph]:
    """Check and copy a model. Its own files are not touched again once the block is entered."""
    graph = Graph(source.label, source.scratch)
    try:
        graph._copy(source)
        yield graph
    except UnicodeDecodeError as error:  # Protobuf reads such a name, but will not write it.
        raise LoadError(
            f"model {source.label!r} has a name that is not UTF-8, {error.object[:80]!r}; "
            "copy or export it again"
        ) from error
    finally:
        graph._close()


def read_skeleton(source: ModelSource) -> ModelProto | None:
    """The graph alone, to look at: no large tensor has its data. None for the .ort format."""
    with _open_model(source) as reader:
        return None if is_ort_format(reader.head()) else parse_model(reader, whole=False)[0]


def external_files(
    source: ModelSource, on_path: Callable[[str], None] = lambda _: None
) -> dict[str, str]:
    """The path of each external-data location that the model uses. `on_path` sees each first."""
    proto = read_skeleton(source)
    locations = sorted(_by_location(source, proto)) if proto else []
    files = {location: _locate(source, location) for location in locations}
    for location, path in files.items():
        on_path(path)
        with _open_data(source, location, path):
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
def _open_model(source: ModelSource) -> Iterator[Reader]:
    with open_reader(f"model {source.label!r}", source.graph) as reader:
        if not reader.size:
            raise LoadError(f"{reader.name} is empty; copy or export it again")
        if what := reader.other_format():
            raise LoadError(f"{reader.name} is {what}")
        yield reader


@contextmanager
def _open_data(source: ModelSource, location: str, path: str) -> Iterator[Reader]:
    with open_reader(f"external data {location!r} of model {source.label!r}", path) as reader:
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


def _locate(source: ModelSource, location: str) -> str:
    if source.data is not None:
        if location not in source.data:
            raise LoadError(f"external data {location!r} of model {source.label!r} is missing")
        return source.data[location]
    if isinstance(source.graph, bytes):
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
