"""Serve a classifier for each of many tenants, in the memory that a few of them would take."""

import argparse
import time

import anyio
import numpy as np
from onnx import numpy_helper, parser

import opstage

WIDTH, CLASSES = 768, 128
GRAPH = f"""
    <ir_version: 10, opset_import: ["": 21]>
    classifier (float[n, {WIDTH}] x) => (float[n, {CLASSES}] scores) {{
        first = MatMul(x, base0)
        active = Relu(first)
        features = MatMul(active, base1)
        scores = MatMul(features, head)
    }}"""
BASE = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32) / 28
WEIGHT_LIMIT = 10_000_000
CALLERS = 8


def head(tenant):
    """Stands for what was learnt from this tenant's data."""
    return np.random.default_rng([1, tenant]).standard_normal((WIDTH, CLASSES), np.float32) / 28


def export(tenant):
    """A whole model, as a training job would save it. Nothing in it says what is shared."""
    model = parser.parse_model(GRAPH)
    for name, weights in ("base0", BASE[0]), ("base1", BASE[1]), ("head", head(tenant)):
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model.SerializeToString()


async def main(tenants=100, requests=2000):
    async def caller():
        for tenant in callers:
            x = chance.standard_normal((1, WIDTH), np.float32)
            began = time.perf_counter()
            outputs = await runtime[f"tenant{tenant}"].run({"x": x})
            latencies.append(time.perf_counter() - began)
            if requests - len(latencies) < 50:  # Each tenant gets the answer of its own model.
                expected = np.maximum(x @ BASE[0], 0) @ BASE[1] @ head(tenant)
                np.testing.assert_allclose(outputs["scores"], expected, atol=1e-3)

    # A few tenants send most of the requests.
    chance, shares, latencies = np.random.default_rng(2), 1 / np.arange(1, tenants + 1), []
    callers = iter(chance.choice(tenants, requests, p=shares / shares.sum()).tolist())

    async with opstage.open_runtime(weight_limit=WEIGHT_LIMIT) as runtime:
        size = 0
        for tenant in range(tenants):
            size += len(source := export(tenant))
            await runtime.load(source, name=f"tenant{tenant}", lazy=True)
        print(f"{tenants} models of {size / 1e6:.0f} MB in all are asleep")

        async with anyio.create_task_group() as group:
            for _ in range(CALLERS):
                group.start_soon(caller)

        models = [runtime[name] for name in runtime]
        wakings = sum([(await model.stats()).wake_latency.count for model in models])
        p50, p99 = np.percentile(latencies, (50, 99)) * 1e3
        print(f"{requests} requests needed {wakings} wakings; p50 {p50:.1f} ms, p99 {p99:.1f} ms")
        awake = sum(model.resident for model in models)
        print(f"{awake} models are awake, in {runtime.resident_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--tenants", type=int, default=100)
    anyio.run(main, arguments.parse_args().tenants)
