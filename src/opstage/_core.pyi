"""The native core. A call that says it blocks releases the GIL; the others return at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, Any]
_Shape: TypeAlias = list[int]
_Tensors: TypeAlias = Sequence[tuple[int, Sequence[int]] | None]
"""The type code and shape of each of a node's inputs; None for one that it leaves out."""
_Type: TypeAlias = tuple[str, int, list[int | str | None] | None, _Type | None]
"""A kind ("tensor", "sequence", "map" or "optional"), an element type, a shape and an item."""

ABI_VERSION: int
LATENCY_BOUNDS: list[float]
"""The upper bound, in seconds, of each latency bucket but the last."""

class Error(Exception):
    fault: Literal["", "not implemented", "unknown op", "domain taken", "damaged"]
    """Why ONNX Runtime refused a model, where that decides anything. Never read the message."""
    op: str
    """The unknown op."""

def before_fork() -> None: ...
def after_fork_in_parent() -> None: ...
def prepare_exit() -> None:
    """The interpreter is about to finalize: stop calling it, and let running work die quietly."""

def trim_heap() -> None:
    """Give the C heap's free pages back to the system. Blocks."""

# Libraries and ops

class Library:
    """A reference to an open library. Its ops, sessions and blocks hold others."""

    def __init__(self, path: str, pinned: bool = False) -> None: ...
    def symbol(self, name: str) -> int: ...
    def ops(self) -> list[Op]: ...
    def close(self) -> None: ...

class Turns:
    """Lets one thread at a time set up or tear down the ops of one library."""

class Op:
    """One op of a library. It does not keep the library open."""

    @property
    def domain(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def signature(self) -> str: ...
    @property
    def has_state(self) -> bool: ...
    @property
    def reads_constants(self) -> bool: ...
    @property
    def row_wise(self) -> bool: ...
    @property
    def layout(self) -> tuple[int, int]:
        """The size and alignment of its instances; zeros if it does not say."""

class NodeSpec:
    def __init__(
        self,
        type: str,
        label: str,
        inputs: Sequence[bool],
        outputs: Sequence[bool],
        overloads: Sequence[tuple[Sequence[int], Sequence[int]]],
    ) -> None:
        """`type` is the node's own op type in the graph, and `label` what errors call it."""

class Node:
    """One node's instance of an op. Every method blocks."""

    @property
    def infers_shapes(self) -> bool: ...
    @staticmethod
    def native(
        spec: NodeSpec,
        op: Op,
        attributes: Mapping[str, Sequence[_Array]],
        turns: Turns,
        abandoned: Callable[[], bool],
    ) -> Node:
        """Set-up that waits for its turn polls `abandoned`, and raises once that is true."""
    @staticmethod
    def python(
        spec: NodeSpec,
        execute: Callable[[Call], None],
        infer: Callable[[list[_Shape | None]], list[_Shape | None]] | None,
        thread_safe: bool,
    ) -> Node: ...
    def prepare(
        self, arrays: dict[int, _Array], stored: dict[int, tuple[int, list[int], Blob]]
    ) -> None:
        """With its constant inputs by index: those to copy, and those to share with the store."""
    def serialize(self) -> bytes: ...
    def deserialize(self, state: bytes) -> None: ...
    def profile(self) -> list[tuple[_Tensors, int]]:
        """The most frequent inputs so far, each with its count."""
    def set_kernels(self, kernels: Sequence[tuple[_Tensors, Op]]) -> None:
        """Replace the static kernels. The device must be paused and idle."""
    def destroy(self) -> None: ...

class Call:
    """One call of a Python op. Once that has been joined, every method raises `Error`."""

    def input_count(self) -> int: ...
    def input(self, index: int) -> _Array | None:
        """A copy."""
    def output_types(self) -> list[int]: ...
    def set_output(self, index: int, value: _Array) -> None: ...
    def allocate(self, type: int, shape: Sequence[int]) -> _Array: ...
    def cancelled(self) -> bool: ...
    def stream(self) -> Stream: ...
    def attached_stream(self, key: str) -> Stream | None: ...
    def launch(self, stream: Stream, work: Callable[[], object], background: bool) -> None: ...
    def join(self, stream: Stream | None) -> None: ...
    def record(self, stream: Stream) -> Event: ...
    def wait(self, stream: Stream, event: Event) -> None: ...
    def parallel_for(self, count: int, work: Callable[[int, int], object]) -> None: ...

# Devices

class Backend:
    """The hooks that a device needs. Any thread may call them, and each fails by raising."""

    def __init__(self, inner: Backend | None = None) -> None:
        """A class that wraps another back end names it, and so is on the same device."""
    @property
    def ordinal(self) -> int | None:
        """The GPU's; None for the CPU."""
    def attach_thread(self) -> None:
        """Make the GPU's context this thread's, for good."""
    def call_in_context(self, function: Callable[[], object]) -> object:
        """Call it with the GPU's context current."""
    def probe(self, stream: int) -> None:
        """Raises if a kernel, perhaps another library's, has ruined the GPU's context."""
    def create_stream(self) -> int: ...
    def bind(self, stream: int) -> None: ...
    def synchronize(self, stream: int) -> None: ...
    def unbind(self, stream: int) -> None: ...
    def destroy(self, stream: int) -> None: ...
    def allocate(self, size: int) -> int:
        """An address, or 0 to refuse."""
    def free(self, address: int, size: int) -> None: ...
    def gone(self) -> bool:
        """Whether the device is lost. If so, no other hook is called."""

class CpuBackend(Backend):
    def __init__(self) -> None: ...

class CudaBackend(Backend):
    def __init__(self, ordinal: int) -> None:
        """Opens the driver. Blocks."""

class GpuTensor:
    """A caller's tensor on a GPU. Where it is a target, `source` stands for it in the outputs."""

    def __init__(self, capsule: object, source: object) -> None: ...
    @property
    def type(self) -> int:
        """0 if ONNX has none like it."""
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def contiguous(self) -> bool: ...

class Stream:
    @property
    def id(self) -> int: ...
    @property
    def key(self) -> str | None:
        """None for a main stream."""
    @property
    def handle(self) -> int: ...
    @property
    def bound(self) -> bool: ...
    def join(self) -> None:
        """Block until the host has run all that is queued."""

class Event: ...

class Allocator:
    def __init__(
        self, backend: Backend, library: Library | None = None, hooks: Sequence[int] = ()
    ) -> None:
        """`hooks` are the addresses of alloc, free, stats, reset_peak and empty_cache, or 0."""
    def stats(self) -> dict[str, int]: ...
    def reset_peak(self) -> None: ...
    def empty_cache(self) -> None: ...
    def close(self) -> None:
        """Drop this reference. Each block holds another. Blocks, as do the three above."""

class _Receiver(Protocol):
    def resolve(self, value: Any, /) -> None: ...
    def reject(self, error: BaseException, /) -> None: ...

class Scheduler:
    """Chooses runs, gives them threads and keeps completions. Only the loop's thread may drain."""

    def __init__(self, backend: Backend, threads: int, spin: bool, eventfd: int) -> None: ...
    def drain(self) -> None:
        """Hand each finished request's result to its receiver."""
    def notices(self) -> list[tuple[str, str, int, int, str | None, str]]:
        """Each one's kind, model, version, stream, key and detail."""
    def pause(self) -> None:
        """Start no more runs."""
    def wait_idle(self, timeout: float) -> bool:
        """Block until nothing runs but what is quarantined."""
    def resume(self) -> None: ...
    def at_rest(self, dozing: int) -> bool:
        """Whether that many runs are all its work, and nothing can happen until one ends."""
    def start_trace(self, limit: int, nodes: bool) -> None: ...
    def stop_trace(self) -> tuple[list[tuple[str, str, int, str | None, int, int]], int]:
        """Each span's name, model, stream, key, start and end (monotonic ns); the count dropped."""
    def close(self) -> None: ...

class Environment:
    """A reference to the process's ONNX Runtime environment. Opening and closing block."""

    def __init__(self, path: str, threads: int) -> None: ...
    @property
    def profiles_runs(self) -> bool:
        """Whether a trace can show each node."""
    @property
    def threads(self) -> int:
        """The size of the shared pool; 0 if it cannot be used."""
    def providers(self) -> list[str]: ...
    def build(self) -> str:
        """The version of ONNX Runtime, and how it was built."""
    def serve_memory(self, ordinal: int) -> None:
        """Have the sessions on this GPU take their memory from us."""
    def close(self) -> None: ...

MOST_MAPPED: int
"""Past this many mappings, blobs are read into memory."""

class Blob:
    """The bytes of a file that never changes, mapped if it is large. It holds no descriptor."""

    def __init__(self, path: str) -> None: ...
    def view(self) -> memoryview:
        """Good only until the blob is closed or collected."""
    def page_out(self) -> None:
        """Take a mapping's pages out of the process, until they are next read."""
    def close(self) -> None:
        """Sessions that use it keep it until they close."""

class Packs:
    """Where sessions share their packed matrices. Nothing leaves it until it and they close."""

    def __init__(self, environment: Environment) -> None: ...
    def close(self) -> None: ...

_Weight = tuple[str, int, Sequence[int], Blob, bool, bool]
"""A name, type, shape and bytes; whether it gets packed, and whether apart from `packs`."""

class Session:
    def __init__(
        self,
        environment: Environment,
        model: str | bytes | Blob,
        *,
        threads: int,
        optimization: int,
        config: Mapping[str, str],
        providers: Sequence[tuple[str, Mapping[str, str]]],
        plan_memory: bool,
        save_to: str | None,
        nodes: Sequence[Node],
        libraries: Sequence[Library],
        gpu_stream: int = 0,
        weights: Sequence[_Weight] = (),
        packs: Packs | None = None,
        on_demand: bool = False,
    ) -> None:
        """Blocks. With `threads=0` it uses the shared pool. `libraries` are ONNX Runtime ones."""
    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
        """Blocks, outside the scheduler, so no custom op can run. None for what is not numbers."""
    def inferred(self) -> set[str]:
        """What its nodes said of their shapes."""
    def inputs(self) -> list[tuple[str, _Type]]: ...
    def defaults(self) -> list[tuple[str, _Type]]: ...
    def outputs(self) -> list[tuple[str, _Type]]: ...
    def metadata(self) -> tuple[dict[str, str], list[str], int]:
        """Its own pairs; the producer, graph name and description, domain, description; version."""
    def close(self) -> None: ...

class Misfit(Exception):
    """An output of a batch, what is wrong with it, and whether that only rules out padding."""

class Request:
    @property
    def source(self) -> Any:
        """The arguments of `prepare`."""
    def ran(self) -> tuple[int, int, int] | None:
        """When its first run began, when its last ended or else now, and the rows in that one."""
    def poll(self, patient: bool, /) -> bool:
        """Let it start. If it is quick, wait a few microseconds for it, and drain.

        True, only for a patient caller, if this must be called again in the loop's next turn.
        """
    def __call__(self) -> None:
        """Withdraw it, or stop it at the next node. Its receiver still gets a result."""

class Carried:
    """One sequence's state. All but `busy`, `on_idle` and `close` need it open and idle."""

    on_idle: Callable[[], object] | None
    """Called once, after its step has been handed back."""
    @property
    def busy(self) -> bool: ...
    @property
    def company(self) -> tuple[bool, bool]:
        """Whether a step that is in doubt was padded, and whether it had a mate unlike it."""
    def probe(self, chunk: int) -> None:
        """Its steps count in no figure, and run this many tokens at a time."""
    def keep(self, answered: int) -> None:
        """The caller has had this many answers. If that is one more, the last step stands."""
    def close(self) -> None: ...

class Executor:
    """One model version's queue, streams and memory.

    Queuing a request reads its receiver's `deadline` and `will_poll`, and sets its `on_abandon`. It
    may set its `poll`, which must then be called in the next turn of the loop.
    """

    direct: bool
    """Whether `try_start` may take anything."""
    find_deadline: Callable[[], float] | None
    """For a receiver whose deadline is None. Not called if runs are too quick for one to matter."""
    on_doubt: Callable[..., object] | None
    """Called in place of a receiver when an answer from a batch must be checked: with that
    receiver, the request's source and priority, its outputs or a `Misfit`, and the length."""

    def __init__(
        self,
        scheduler: Scheduler,
        allocator: Allocator,
        name: str,
        version: int,
        memory_limit: int | None,
        bind_streams: bool,
        max_queue: int,
        max_concurrency: int | None,
        priority: int,
    ) -> None: ...
    def first_stream(self) -> int:
        """The handle of its first main stream, which is made if need be. Blocks."""
    def start(
        self,
        wide: Session,
        narrow: Session,
        inputs: Sequence[tuple[str, int, Sequence[int] | None, bool, Session | None]],
        outputs: Sequence[str],
    ) -> None:
        """Blocks. An input is a name, a type (0 if no tensor), a shape, whether it is optional and,
        for a sequence of tensors, a session whose output "empty" is an empty one."""
    def batch(
        self,
        inputs: Sequence[tuple[int | None, Sequence[int], _Array | None]],
        outputs: Sequence[tuple[int | None, Sequence[int], None]],
        named: Sequence[Sequence[tuple[int, int]]],
        max_size: int,
        proved: bool,
    ) -> None:
        """Each value's batch axis, padded axes and filler; where each named dimension is."""
    def set_joining(self, joins: bool, pads: bool, checks: bool) -> None: ...
    def try_start(self, inputs: object, receiver: _Receiver, priority: int | None) -> bool:
        """Queue a run for every output. False for unclean arrays, with no room, or in a watch."""
    def prepare(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None,
        into: Mapping[str, tuple[_Array | GpuTensor, bool]] | None,
    ) -> Request:
        """From converted inputs, on any thread. The flag in `into` lets the graph write there."""
    def submit(self, request: Request, receiver: _Receiver, priority: int) -> None: ...
    def carry(
        self,
        carried: Sequence[tuple[int, int, Sequence[int], int | None, int | None, bool]],
        mask: int | None,
        positions: int | None,
        later: int | None,
        tokens: Sequence[int],
        outputs: Sequence[tuple[int | None, bool]],
        capacity: int,
        own_mask: bool,
        budget: int | None,
    ) -> None:
        """Declare its state, as `StatePlan` has it. After any `batch`, which is then for steps."""
    def trust_steps(self, joins: bool, pads: bool, joined_checks: int, padded_checks: int) -> None:
        """Of each kind of answer, none (0), some (1) or all (2) are put in doubt."""
    def open_sequence(
        self, initial: list[_Array | None], position: int, free_on_host: int
    ) -> Carried | None:
        """None while other sequences leave no room."""
    def allow_chunks(self) -> None:
        """From now on, a long prompt runs a part at a time."""
    def try_step(
        self,
        sequence: Carried,
        answered: int,
        inputs: object,
        outputs: object,
        receiver: _Receiver,
        priority: int | None,
    ) -> bool:
        """As `try_start`. With no `outputs`, it is for those that are not carried."""
    def submit_step(
        self,
        request: Request,
        sequence: Carried,
        answered: int,
        receiver: _Receiver,
        priority: int,
        alone: bool,
    ) -> None:
        """Raises `InvalidInputError` if the step does not fit its sequence."""
    def written(self, sequence: Carried) -> dict[str, _Array]:
        """Takes the copies of what a step that is in doubt, or `alone`, wrote to its state."""
    def experiment(
        self,
        members: Sequence[Mapping[str, Any]],
        outputs: Sequence[str] | None,
        length: int,
    ) -> Request:
        """To run these as one batch, padded to `length`, ahead of the queue and uncounted."""
    def measure(self, inputs: Mapping[str, Any]) -> tuple[int, int, int]:
        """A key that is equal for those that may be joined, or 0; their rows; their length."""
    def watch(self, receiver: _Receiver) -> None:
        """Resolve this once one of its requests has left the queue or ended."""
    def waiting(self, priority: int) -> int:
        """Requests that wait for a slot."""
    @property
    def outstanding(self) -> int:
        """Requests that have not been drained."""
    def stats(self) -> dict[str, Any]: ...
    def memory_stats(self) -> dict[str, int]: ...
    def overdue(self) -> float:
        """Seconds since the earliest cancellation of a run that still goes on, or 0."""
    def last_request(self) -> float:
        """When the latest was queued, by `time.monotonic`, or 0."""
    def quarantine(self) -> None:
        """Give the slots of its running work to others."""
    def join(self) -> None:
        """Block until none of its runs is queued or running."""
    def attached_streams(self) -> list[Stream]: ...
    def main_streams(self) -> list[Stream]: ...
    def release_memory(self) -> None:
        """Blocks. Blocks that callers still hold go straight to the back end when they let go."""

# The tuned kernels. native/src/ort/tuned_ops.hpp describes the ops that run them.
PACKING_VERSION: int

def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""

def pack_weight(
    weight: _Array,
    format: str,
    instruction_set: str,
    bias: _Array | None = None,
    gated: bool = False,
    smooth: _Array | None = None,
) -> _Array:
    """Blocks. The bytes of a `[k, n]` weight as "int8", "int8_wide", "bf16" or "float32".

    A gated weight has its gates in the first half of its columns. `smooth` divides each input, and
    multiplies its weights, before both are rounded to integers.
    """

def product_rate(
    format: str, instruction_set: str, rows: int, k: int, n: int, seconds: float
) -> float:
    """Blocks. The multiply-adds in a CPU second of a bare product, on one thread."""

# The bodies of HTTP requests. Past 64 KiB these block. A misfit is an `Error` that says what came.
_Body: TypeAlias = bytes | bytearray | memoryview

def outline_request(body: _Body, end: int, limit: int, /) -> bytes:
    """Its JSON, checked, with `[start, end]` for each tensor's data. `limit` bounds the result."""

def read_json(body: _Body, start: int, end: int, into: _Array, type: int, /) -> None:
    """Fill a new array from a span that `outline_request` gave."""

def read_strings(body: _Body, start: int, end: int, into: _Array, /) -> None:
    """Fill a new array from strings that each follow their length."""

def split_plain(data: bytes, /) -> tuple[bytes, dict[bytes, bytes], bytearray] | None:
    """The URL, headers and body, if this is exactly one POST that leaves its connection open."""

def read_plain(body: _Body, /) -> tuple[str | None, dict[str, _Array]] | None:
    """The id and inputs, if a small request is valid and has only those, as numbers in JSON."""

def write_plain(
    name: str, version: int, id: str | None, outputs: dict[str, Any], /
) -> bytes | None:
    """The response, if the outputs are a few numbers."""

def write_tensor(
    array: _Array, type: int, binary: bool, blocks: bool, extend: Callable[[bytes], None], /
) -> None:
    """Call `extend` with each piece of the elements' JSON. Only strings can be `binary`."""
