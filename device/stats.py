"""The figures that a model and a runtime report."""

import bisect
import operator
from collections import Counter
from typing import Literal, Self

import msgspec

from opstage import _core
from opstage.options import PRIORITIES, Precision

LATENCY_BOUNDS: tuple[float, ...] = tuple(_core.LATENCY_BOUNDS)


class MemoryStats(msgspec.Struct, frozen=True):
    """Names follow PyTorch's where they mean the same."""

    allocated_bytes: int = 0
    """In use by runs, by ops, and by outputs that callers still hold."""
    peak_allocated_bytes: int = 0
    reserved_bytes: int = 0
    """Taken from the back end: what is allocated, and what is cached."""
    peak_reserved_bytes: int = 0
    weight_bytes: int = 0
    """The graphs' weights, which are in none of the other figures."""
    active_blocks: int = 0
    num_allocs: int = 0
    num_device_alloc: int = 0
    num_device_free: int = 0
    num_alloc_retries: int = 0
    num_ooms: int = 0

    def __add__(self, other: Self) -> Self:
        pairs = map(msgspec.structs.astuple, (self, other))
        return type(self)(*map(operator.add, *pairs))


class Latency(msgspec.Struct):
    """A histogram of durations, in seconds."""

    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    """One for each of `bounds`, and one for what passed the last."""
    total: float = 0.0

    @property
    def bounds(self) -> tuple[float, ...]:
        return LATENCY_BOUNDS

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.total / (self.count or 1)

    def quantile(self, share: float) -> float:
        """An estimate, good to within a bucket: a factor of two."""
        rank = share * self.count
        for low, high, count in zip((0.0, *LATENCY_BOUNDS), LATENCY_BOUNDS, self.counts):  # noqa: B905
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return LATENCY_BOUNDS[-1] if self.count else 0.0

    def record(self, duration: float) -> None:
        self.counts[bisect.bisect_left(LATENCY_BOUNDS, duration)] += 1
        self.total += duration

    def __add__(self, other: Self) -> Self:
        counts = list(map(operator.add, self.counts, other.counts))
        return type(self)(counts, self.total + other.total)

    def __repr__(self) -> str:
        return f"Latency(count={self.count}, mean={self.mean:.3g}, p99={self.quantile(0.99):.3g})"


class BatchingStatus(msgspec.Struct, frozen=True):
    """Whether a model's requests are joined and padded, and why not."""

    model: str
    state: Literal["proved", "trial", "passed", "single"]
    """Requests are joined if it is "proved" or "passed"."""
    padding: Literal["off", "trial", "passed", "stopped"]
    """They are padded if it is "passed"."""
    output: str = ""
    """The output that is in doubt, or that changed."""
    cause: str = ""


class PrecisionStatus(msgspec.Struct, frozen=True):
    """What came of a model's `precision`."""

    requested: Precision
    share: float = 0.0
    """Of its multiplications, those that were replaced. At zero, it runs as it was exported."""
    kernels: dict[str, float] = {}
    """The share that each tuned kernel does, such as "linear int8"."""
    instruction_set: str = ""
    error: float = 0.0
    """Of the output that moved most when it was checked, relative to that output's size."""
    checked_on: str = ""
    """Which inputs: "warmup" or "generated"."""
    note: str = ""
    """Why nothing was replaced, or what the check could not reach."""


class ModelStats(msgspec.Struct, frozen=True):
    """A model's requests since it was loaded."""

    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    rejected: int = 0
    """Refused with `InvalidInputError` or `OverloadedError` before they were queued."""
    queue_depth: int = 0
    """Requests that wait for a run, or for room in the queue."""
    running: int = 0
    batch_sizes: dict[int, int] = {}
    """How many runs had each number of rows. Without batching, each run counts as 1."""
    queue_latency: Latency = msgspec.field(default_factory=Latency)
    """Of each request."""
    run_latency: Latency = msgspec.field(default_factory=Latency)
    """Of each run."""
    batching: BatchingStatus | None = None
    """Of the version that serves. None without batching."""
    dropped: int = 0
    """Never started, since they could not have been answered before their deadlines."""
    queue_latency_by_priority: dict[str, Latency] = msgspec.field(
        default_factory=lambda: {priority: Latency() for priority in PRIORITIES}
    )
    sequences: int = 0
    """How many are open."""
    wake_latency: Latency = msgspec.field(default_factory=Latency)
    """Of each waking of a lazy model, with any wait for room."""
    sleeps: int = 0
    precision: PrecisionStatus | None = None
    """Of the version that serves. None unless it was loaded with one."""

    def __add__(self, other: Self) -> Self:
        ours, theirs = map(msgspec.structs.asdict, (self, other))
        total = {k: v + theirs[k] for k, v in ours.items() if isinstance(v, int | Latency)}
        waits = other.queue_latency_by_priority
        return type(self)(
            **total,
            batch_sizes=dict(Counter(self.batch_sizes) + Counter(other.batch_sizes)),
            batching=other.batching or self.batching,
            precision=other.precision or self.precision,
            queue_latency_by_priority={
                k: v + waits[k] for k, v in self.queue_latency_by_priority.items()
            },
        )


def core_stats(core: _core.Executor) -> ModelStats:
    figures = core.stats()
    waits = dict(zip(PRIORITIES, (Latency(**each) for each in figures["waits"]), strict=True))
    figures |= {"queue_latency_by_priority": waits, "queue_latency": sum(waits.values(), Latency())}
    return msgspec.convert(figures, ModelStats)
