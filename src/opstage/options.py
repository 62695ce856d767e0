"""The settings that `open_runtime` and `load` take."""

import itertools
import math
import numbers
import operator
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import force_setattr

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
Precision = Literal["float32", "bf16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
OPTIMIZATION_LEVELS = {"none": 0, "basic": 1, "extended": 2, "all": 99}
CPU_PROVIDER = "CPUExecutionProvider"
DENORMAL_KEY = "session.set_denormal_as_zero"
_OWNED_KEYS = {
    "the runtime's models share their threads, which open_runtime(threads=) counts": (
        "session.intra_op",
        "session.inter_op",
        "session.use_per_session_threads",
        "session.execution_mode",
    ),
    "memory is set by memory_limit=, static_shapes= and open_runtime(allocator=)": (
        "session.use_env_allocators",
        "session.enable_cpu_mem_arena",
        "session.enable_mem_pattern",
    ),
    "the level is SessionOptions(optimization=)": ("session.graph_optimization_level",),
    "it reads and saves the model's files": (
        "session.load_model_format",
        "session.save_model_format",
        "session.use_ort_model_bytes_",
        "session.optimized_model_",
        "session.save_external_prepacked_constant_initializers",
        "session.model_external_initializers_file_folder_path",
    ),
}
"""The starts of the configuration keys that are refused, under the reason."""
_OWNED_CUDA_OPTIONS = ("device_id", "has_user_compute_stream", "user_compute_stream")
_CUDA_ARENA_OPTIONS = ("gpu_mem_limit", "arena_extend_strategy", "gpu_external_")


class SessionOptions(msgspec.Struct, frozen=True):
    """ONNX Runtime's settings for one model."""

    optimization: Literal["none", "basic", "extended", "all"] = "all"
    config: Mapping[str, Any] = {}
    """Session configuration entries, such as `session.set_denormal_as_zero`."""
    providers: Sequence[Any] = ()
    """Execution providers to prefer to the device's: names, or pairs of a name and its options."""

    def __post_init__(self) -> None:
        if self.optimization not in list(OPTIMIZATION_LEVELS):
            raise ValueError(
                f"optimization is one of {', '.join(map(repr, OPTIMIZATION_LEVELS))}, "
                f"not {self.optimization!r}"
            )
        force_setattr(self, "config", _entries("config", self.config))
        _check_config(self.config)
        providers = map(_provider, as_list("providers", self.providers))
        force_setattr(self, "providers", tuple(providers))
        _check_cuda(dict(self.providers).get("CUDAExecutionProvider", {}))
        if dict(self.providers).get(CPU_PROVIDER):
            raise ValueError(f"options for {CPU_PROVIDER} would do nothing; take them out")


class Batching(msgspec.Struct, frozen=True):
    """How requests that queue together may be joined."""

    max_size: int = 32
    """The most rows in one run."""
    pad: str | None = None
    """The name of the dimension along which inputs may be padded."""
    pad_values: Mapping[str, Any] | None = None
    """What to pad each input with, if not zero."""
    shared: Sequence[str] = ()
    """Inputs with no batch axis. Requests are joined only when these are equal."""
    allow_inexact: bool = False
    """Accept a graph that rounds with a scale taken from the whole batch."""
    row_wise: Sequence[str] = ()
    """Custom ops, as "domain::Name", whose every output row depends only on its own input row."""
    axes: Mapping[str, int] | None = None
    """The batch axis of each input and output whose rows are not on axis 0."""

    def __post_init__(self) -> None:
        if not isinstance(self.axes, Mapping | None):
            raise TypeError(f"axes maps inputs and outputs to their batch axes, not {self.axes!r}")
        axes = {k: whole_number(f"axes[{k!r}]", v, 0) for k, v in (self.axes or {}).items()}
        force_setattr(self, "axes", axes)
        force_setattr(self, "max_size", whole_number("max_size", self.max_size))
        force_setattr(self, "shared", tuple(as_list("shared", self.shared)))
        if not all(isinstance(name, str) for name in self.shared):
            raise TypeError(f"shared is a list of input names, not {list(self.shared)!r}")
        force_setattr(self, "row_wise", tuple(as_list("row_wise", self.row_wise)))
        if not all(isinstance(name, str) and "::" in name for name in self.row_wise):
            raise TypeError(f"row_wise lists ops as 'domain::Name', not {list(self.row_wise)!r}")
        if not isinstance(self.allow_inexact, bool):
            raise TypeError(f"allow_inexact must be True or False, got {self.allow_inexact!r}")
        if not isinstance(self.pad, str | None):
            raise TypeError(f"pad is the name of a dimension, not {self.pad!r}")
        if not isinstance(self.pad_values, Mapping | None):
            raise TypeError(f"pad_values maps input names to values, not {self.pad_values!r}")
        if self.pad_values and self.pad is None:
            raise ValueError("pad_values needs pad, the name of the dimension to pad")
        force_setattr(self, "pad_values", dict(self.pad_values or {}))
        for name in axes.keys() & set(self.shared):
            raise ValueError(f"{name!r} is shared, so it has no batch axis; take it out of axes")

    def axis(self, name: str) -> int:
        """The batch axis of an input or output."""
        return self.axes.get(name, 0) if self.axes else 0


class State(msgspec.Struct, frozen=True):
    """What a model carries from one step of a sequence to the next."""

    carry: Mapping[str, str]
    """Each output, and the input that it feeds. A `*` in both stands for the same text."""
    capacity: int | None = None
    """The most tokens in one sequence, for state that grows."""
    mask: str | None = None
    """The input that marks the tokens so far, which the runtime supplies."""
    positions: str | None = None
    """The input that numbers a step's tokens, which the runtime supplies."""

    def __post_init__(self) -> None:
        pairs = self.carry.items() if isinstance(self.carry, Mapping) else [(None, None)]
        if not all(isinstance(name, str) for pair in pairs for name in pair):
            raise TypeError(f"carry maps outputs' names to inputs' names, not {self.carry!r}")
        if not self.carry:
            raise ValueError("carry is empty; name an output and the input that it feeds")
        for output, fed in self.carry.items():
            if not output.count("*") == fed.count("*") <= 1:
                raise ValueError(f"{output!r} and {fed!r} must each have one '*', or neither any")
        force_setattr(self, "carry", dict(self.carry))
        if self.capacity is not None:
            force_setattr(self, "capacity", whole_number("capacity", self.capacity))
        for option, name in ("mask", self.mask), ("positions", self.positions):
            if not isinstance(name, str | None):
                raise TypeError(f"{option} is the name of an input, not {name!r}")
            if name is not None and self.capacity is None:
                raise ValueError(f"{option} needs capacity, the most tokens in a sequence")
        if self.mask is not None and self.mask == self.positions:
            raise ValueError(f"mask and positions are both {self.mask!r}; each needs its own input")


class PluggableAllocator(msgspec.Struct, frozen=True):
    """A library's allocator, to use in place of opstage's cache. Hooks are symbol names."""

    path: str | os.PathLike[str]
    alloc: str
    free: str
    stats: str | None = None
    reset_peak: str | None = None
    empty_cache: str | None = None
    timeout: float | None = 300.0
    """Seconds that the library may take to load."""

    def __post_init__(self) -> None:
        force_setattr(self, "timeout", seconds("timeout", self.timeout))
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"an allocator's path is that of a library, not {self.path!r}")
        for index, symbol in enumerate(self.symbols):
            if not isinstance(symbol, str) and (index < 2 or symbol is not None):
                raise TypeError(f"an allocator's hooks are symbol names, not {symbol!r}")

    @property
    def symbols(self) -> tuple[str | None, ...]:
        return self.alloc, self.free, self.stats, self.reset_peak, self.empty_cache


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Check an argument that counts something."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not least <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, got {value}")
    return operator.index(value)


def rank(priority: object) -> int:
    """Check a priority, and give its place in `PRIORITIES`."""
    if not isinstance(priority, str) or priority not in PRIORITIES:
        raise ValueError(f"priority is 'high', 'normal' or 'low', not {priority!r:.100}")
    return PRIORITIES.index(priority)


def seconds(name: str, value: Any) -> float:
    """Check a timeout. None means no limit."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or more seconds, got {value}")
    return float(value)


def as_list(name: str, value: Any) -> list[Any]:
    """Check an argument that lists things. None lists nothing."""
    if value is None:
        return []
    if isinstance(value, Mapping):  # Iterating would drop its values.
        raise TypeError(f"{name} is a list, not a {type(value).__name__}")
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} is a list; write {name}=[{value!r:.200}]")
    return list(value)


def _provider(entry: Any) -> tuple[str, dict[str, str]]:
    match (entry, None) if isinstance(entry, str) else entry:
        case (str(name), options):
            return name, _entries(name, options)
    raise TypeError(f"a provider is a name, or a pair of a name and its options, not {entry!r}")


def _check_config(config: Mapping[str, str]) -> None:
    for key, (reason, starts) in itertools.product(config, _OWNED_KEYS.items()):
        if key.startswith(starts):
            raise ValueError(f"opstage sets {key!r} itself: {reason}; take it out of config")
    if (value := config.get(DENORMAL_KEY, "0")) not in ("0", "1"):
        raise ValueError(f"{DENORMAL_KEY!r} is '0' or '1'; ONNX Runtime would ignore {value!r}")
    if value == "1" and platform.machine() != "x86_64":
        raise ValueError(f"{DENORMAL_KEY!r} works only on x86-64; take it out of config")


def _check_cuda(options: Mapping[str, str]) -> None:
    for key, value in options.items():
        if key in _OWNED_CUDA_OPTIONS:
            raise ValueError(f"opstage sets {key!r} itself; take it out of providers")
        if key.startswith(_CUDA_ARENA_OPTIONS):
            raise ValueError(
                f"{key!r} would do nothing, as opstage's allocator replaces the provider's; "
                "use memory_limit= or a PluggableAllocator"
            )
        if key == "enable_cuda_graph" and value.lower() not in ("0", "false"):
            raise ValueError(
                "'enable_cuda_graph' needs the same addresses in every run, which opstage does "
                "not keep; take it out of providers"
            )


def _entries(name: str, entries: Any) -> dict[str, str]:
    if entries is None:
        return {}
    if not isinstance(entries, Mapping):
        raise TypeError(f"the options in {name!r} must be a mapping, got {entries!r}")
    for key, value in entries.items():
        if not isinstance(key, str) or not isinstance(value, str | int | float):
            raise TypeError(f"{name!r} maps strings to strings, but has {key!r}: {value!r}")
    return {k: str(int(v) if isinstance(v, bool) else v) for k, v in entries.items()}
