"""A model's configuration and statistics, and a request's priority, in Triton's terms."""

from typing import Any

from opstage.device.sequences.names import carried_pairs, step_signature
from opstage.device.stats import ModelStats
from opstage.model import Model
from opstage.options import PRIORITIES, Priority
from opstage.serving.protocol import describe
from opstage.values import ValueInfo

PLATFORM = "onnx_onnxv1"
EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
    "sequence(string_id)",
    "statistics",
]


def priority_of(level: int | None) -> Priority | None:
    """1 is the highest level, and 0 leaves it to the model."""
    return PRIORITIES[min(level, len(PRIORITIES)) - 1] if level else None


def tensors_of(model: Model) -> tuple[list[ValueInfo], list[ValueInfo]]:
    """The inputs and outputs that clients see. With state, they are those of a step."""
    if (state := model.state) is None:
        return model.inputs, model.outputs
    carried = [output for _, output in carried_pairs(state, model.signature)]
    inputs = step_signature(state, model.signature).inputs
    return list(inputs), [info for info in model.outputs if info not in carried]


def configuration(model: Model, sequence_timeout: float) -> dict[str, Any]:
    """Triton's `ModelConfig`. With a `max_batch_size`, no tensor's `dims` has the batch axis."""

    def tensor(info: ValueInfo) -> dict[str, Any]:
        entry = describe(info)
        kind = "STRING" if entry["datatype"] == "BYTES" else entry["datatype"]
        return {
            "name": info.name,
            "data_type": f"TYPE_{kind}",
            "dims": entry["shape"][bool(rows) :],
        }

    batching, (inputs, outputs) = model.batching, tensors_of(model)
    rows = 0
    if batching and not (batching.shared or any((batching.axes or {}).values()) or model.state):
        rows = batching.max_size
    config = {
        "name": model.name,
        "platform": PLATFORM,
        "max_batch_size": min(rows, 2**31 - 1),
        "input": [tensor(info) | {"optional": info.optional} for info in inputs],
        "output": list(map(tensor, outputs)),
    }
    if model.state:
        idle = round(min(sequence_timeout * 1e6, 2**63))
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    elif batching:
        config["dynamic_batching"] = {"priority_levels": len(PRIORITIES)}
    return config


def statistics(name: str, version: int, stats: ModelStats, last: float) -> dict[str, Any]:
    """Triton's `ModelStatistics`. Its tools need every field, so what is not timed takes 0 ns."""

    def spent(count: int, seconds: float = 0) -> dict[str, int]:
        return {"count": count, "ns": round(seconds * 1e9)}

    def computing(runs: int, seconds: float = 0) -> dict[str, Any]:
        untimed = {f"compute_{side}": spent(runs) for side in ("input", "output")}
        return untimed | {"compute_infer": spent(runs, seconds)}

    queue, run, sizes = stats.queue_latency, stats.run_latency, sorted(stats.batch_sizes.items())
    return {
        "name": name,
        "version": str(version),
        "last_inference": round(last * 1000),
        "inference_count": sum(size * runs for size, runs in sizes),
        "execution_count": sum(stats.batch_sizes.values()),
        "inference_stats": {
            "success": spent(stats.completed, stats.completed * (queue.mean + run.mean)),
            "fail": spent(stats.failed + stats.rejected + stats.cancelled + stats.dropped),
            "queue": spent(queue.count, queue.total),
            **computing(run.count, run.total),
            "cache_hit": spent(0),
            "cache_miss": spent(0),
        },
        "batch_stats": [{"batch_size": size, **computing(runs)} for size, runs in sizes],
    }
