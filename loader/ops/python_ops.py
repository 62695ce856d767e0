"""Ops written in Python: the decorator, and the context that their `execute` gets."""

import inspect
import operator
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from opstage import _core
from opstage.loader.ops.signature import OP_TYPES, OpSignature
from opstage.values import DTYPES

Array = np.ndarray[Any, Any]
C = TypeVar("C", bound=type)

_CODES = {DTYPES[name]: code for name, code in OP_TYPES.items() if name != "string"}


class Declaration(msgspec.Struct, frozen=True):
    domain: str
    name: str
    signature: OpSignature
    thread_safe: bool
    row_wise: bool


def op(
    domain: str, name: str, signature: str, *, thread_safe: bool = False, row_wise: bool = False
) -> Callable[[C], C]:
    """Declare a class to be an op. Nothing is registered: a model gets it by listing it."""
    parsed = OpSignature.of_op(domain, name, signature)
    declaration = Declaration(domain, name, parsed, thread_safe, row_wise)

    def declare(cls: C) -> C:
        if not isinstance(cls, type) or not callable(getattr(cls, "execute", None)):
            raise TypeError(f"op {domain}::{name} must be a class with an execute(self, ctx)")
        for member in ("execute", "prepare"):
            if inspect.iscoroutinefunction(getattr(cls, member, None)):
                raise TypeError(f"{member} of op {domain}::{name} runs on a thread; drop its async")
        if inspect.isfunction(inspect.getattr_static(cls, "infer_shapes", None)):
            raise TypeError(f"infer_shapes of op {domain}::{name} must be a @staticmethod")
        setattr(cls, "__opstage_op__", declaration)  # noqa: B010
        return cls

    return declare


def declaration_of(cls: type) -> Declaration:
    declaration = getattr(cls, "__opstage_op__", None)
    if not isinstance(declaration, Declaration):
        raise TypeError(f"{cls.__qualname__} is not an op; decorate it with @opstage.op(...)")
    return declaration


class Stream:
    """An in-order queue of work, which the runtime owns."""

    def __init__(self, native: _core.Stream) -> None:
        self._native = native

    def id(self) -> int:
        """Unique in the process."""
        return self._native.id


class Context:
    """One call of an op. Arrays that it gives own their memory, so they may be kept."""

    def __init__(self, call: _core.Call, instance: "Instance") -> None:
        self._call = call
        self._instance = instance
        self._types = call.output_types()
        self._outputs: dict[int, Array] = {}

    @property
    def input_count(self) -> int:
        return self._call.input_count()

    @property
    def output_count(self) -> int:
        return len(self._types)

    def input(self, index: int) -> Array | None:
        """A read-only copy, or None if the node leaves this input out."""
        if index < 0:
            raise IndexError(f"the node has no input {index}")
        return self._call.input(index)

    def has_output(self, index: int) -> bool:
        return 0 <= index < len(self._types) and self._types[index] != 0

    def output(self, index: int, shape: int | Sequence[int]) -> Array:
        """An array to fill. What it holds when the call has been joined is the output."""
        if not self.has_output(index):
            raise IndexError(f"the node has no output {index}")
        sizes = _sizes(shape)
        if index not in self._outputs:
            strings = self._types[index] == OP_TYPES["string"]
            self._outputs[index] = (
                np.full(sizes, "", object)
                if strings
                else self._call.allocate(self._types[index], sizes)
            )
        if self._outputs[index].shape != sizes:
            raise ValueError(f"output {index} already has the shape {self._outputs[index].shape}")
        return self._outputs[index]

    def workspace(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """Uninitialised memory that counts towards the model's limit."""
        if np.dtype(dtype) not in _CODES:
            raise TypeError(f"an op's memory holds numbers, not {np.dtype(dtype)}")
        return self._call.allocate(_CODES[np.dtype(dtype)], _sizes(shape))

    def persistent(
        self, key: str, shape: int | Sequence[int], dtype: DTypeLike = np.float32
    ) -> Array:
        """Zeroed at first, and the same for this node and key until it is released."""
        with self._instance.lock:
            if (array := self._instance.persistent.get(key)) is None:
                array = self._instance.persistent[key] = self.workspace(shape, dtype)
                array[...] = 0
        if array.shape != _sizes(shape) or array.dtype != dtype:
            raise ValueError(
                f"persistent memory {key!r} is already {array.dtype}{array.shape}; call "
                "release_persistent first"
            )
        return array

    def release_persistent(self, key: str) -> None:
        """Forget a key, so that it may have another shape. Its array lasts while it is held."""
        with self._instance.lock:
            self._instance.persistent.pop(key, None)

    def cancelled(self) -> bool:
        """Whether nobody wants this run's answer any more."""
        return self._call.cancelled()

    def stream(self) -> Stream:
        """The current run's main stream."""
        return Stream(self._call.stream())

    def attached_stream(self, key: str | None) -> Stream | None:
        """The executor's stream for this key, or None where no stream can be had."""
        native = self._call.attached_stream(key) if key else None
        return Stream(native) if native else None

    def launch(self, stream: Stream, work: Callable[[], object]) -> None:
        """Queue work, which is joined before the node's outputs are used."""
        self._call.launch(_native(stream), work, False)

    def launch_background(self, stream: Stream, work: Callable[[], object]) -> None:
        """Queue work that may outlive the run. It is joined at shutdown."""
        self._call.launch(_native(stream), work, True)

    def join(self, stream: Stream | None = None) -> None:
        """Wait for what this call launched on a stream, or on all. Raises if any of it failed."""
        self._call.join(stream._native if stream else None)

    def record(self, stream: Stream) -> _core.Event:
        """Mark all that is queued on a stream so far."""
        return self._call.record(_native(stream))

    def wait(self, stream: Stream, event: _core.Event) -> None:
        """Hold a stream's later work until the event is reached."""
        self._call.wait(_native(stream), event)

    def parallel_for(self, count: int, work: Callable[[int], object]) -> None:
        """Call `work` with each index below `count`, on the threads that this run has."""
        self._call.parallel_for(count, lambda begin, end: [work(i) for i in range(begin, end)])


class Instance:
    """One node's object, as the core calls it."""

    def __init__(self, cls: type, attributes: Mapping[str, Any]) -> None:
        self.op = cls(dict(attributes)) if _takes_attributes(cls) else cls()
        self.lock = threading.Lock()
        self.persistent: dict[str, Array] = {}
        self._attributes = attributes

    def execute(self, call: _core.Call) -> None:
        context = Context(call, self)
        returned = self.op.execute(context)
        call.join(None)
        if isinstance(returned, np.ndarray):
            _check_returned(returned, context._outputs.values())
        for index, array in context._outputs.items():
            call.set_output(index, array)

    def infer_shapes(self, shapes: list[list[int] | None]) -> list[list[int] | None]:
        try:
            inferred = type(self.op).infer_shapes(self._attributes, _InputShapes(shapes))
            return [
                None if shape is None else list(_sizes(-1 if n is None else n for n in shape))
                for shape in inferred or ()
            ]
        except _UnknownRankError:
            return []


def _check_returned(array: Array, outputs: Collection[Array]) -> None:
    """After `y = ctx.output(...)` and then `y = 2 * x`, the answer would be unwritten memory."""
    if outputs and array.size and not any(np.may_share_memory(array, each) for each in outputs):
        raise TypeError(
            "execute returned an array that is none of its outputs; return nothing, and fill each "
            "output in place, as in ctx.output(0, y.shape)[...] = y"
        )


def reads_constants(cls: type) -> bool:
    """Whether its `prepare` has an argument that is required, or is named `constants`."""
    if not callable(prepare := getattr(cls, "prepare", None)):
        return False
    member = inspect.getattr_static(cls, "prepare")
    unbound = hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod)
    try:
        parameters = list(inspect.signature(prepare).parameters.values())
    except ValueError:  # It is compiled, and does not say.
        return False
    return any(
        (each.default is each.empty or each.name == "constants") and each.kind < each.VAR_POSITIONAL
        for each in parameters[unbound:]
    )


def _takes_attributes(cls: Any) -> bool:
    return cls.__init__ is not object.__init__ and bool(inspect.signature(cls).parameters)


class _UnknownRankError(Exception):
    pass


class _InputShapes(Sequence[Any]):
    """Reading a shape that is not known quietly ends the inference."""

    def __init__(self, shapes: list[list[int] | None]) -> None:
        self._shapes = shapes

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _InputShapes(self._shapes[index])
        if (shape := self._shapes[index]) is None:
            raise _UnknownRankError
        return tuple(shape)


def _sizes(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))


def _native(stream: Stream | None) -> _core.Stream:
    if not isinstance(stream, Stream):
        raise TypeError(f"expected a stream, got {stream!r}; test what attached_stream gives")
    return stream._native
