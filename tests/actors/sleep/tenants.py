"""Models of a known size, and an op that a test can hold up as it starts or runs."""

import threading

import numpy as np
from onnx import helper, numpy_helper

import opstage

WIDTH = 512
MATRIX = WIDTH * WIDTH * 4
X = np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]


def room_for(count):
    return count * MATRIX + MATRIX // 2


def matrix(seed):
    return np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / 20


def tenant(*seeds, op=None):
    """x times the matrix of each seed, and then through a `demo` op."""
    nodes = [
        helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(len(seeds))
    ]
    nodes.append(helper.make_node(op or "Identity", nodes[-1].output, ["y"], domain=op and "demo"))
    weights = [numpy_helper.from_array(matrix(seed), f"w{n}") for n, seed in enumerate(seeds)]
    ends = [[helper.make_tensor_value_info(name, 1, ["n", WIDTH])] for name in ("x0", "y")]
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("demo", 1)]
    graph = helper.make_graph(nodes, "tenant", *ends, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=imports).SerializeToString()


async def answers(model, *seeds, **options):
    """Run it, and check that the answer is that of these matrices."""
    expected = X
    for seed in seeds:
        expected = expected @ matrix(seed)
    outputs = await model.run({"x0": X}, **options)
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-4)
    return outputs


class Valve:
    """demo::Valve copies its input. Clear `starts` or `runs` to hold it up there."""

    def __init__(self):
        self.starts, self.runs = threading.Event(), threading.Event()
        self.starts.set()
        self.runs.set()
        self.instances, self.seen, self.failure = 0, [], None
        valve = self

        @opstage.op("demo", "Valve", "float32 -> float32", thread_safe=True, row_wise=True)
        class Op:
            def prepare(self):
                valve.instances += 1
                assert valve.starts.wait(60)
                if valve.failure:
                    raise valve.failure

            def execute(self, ctx):
                x = ctx.input(0)
                valve.seen.append(float(x.flat[0]))
                assert valve.runs.wait(60)
                ctx.output(0, x.shape)[...] = x

        self.op = Op
