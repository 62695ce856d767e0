"""The tuned ops as one-node models, and what they should give, in float64."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from opstage import _core

SETS = _core.instruction_sets()
FORMATS = "int8", "int8_wide", "bf16", "float32"
INPUTS = {
    "Linear": "x w w2 residual pre_scale pre_bias post_scale post_bias mask".split(),
    "Attention": "q k v mask".split(),
}
LOWEST = np.finfo(np.float32).min
each_set = pytest.mark.parametrize("instructions", SETS)

_erf = np.vectorize(math.erf, otypes=[float])
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


def one_node(op, inputs, outputs="y", **attributes):
    """A model. Packed weights are inputs too, so it serves any shape."""
    inputs, outputs = inputs.split(), outputs.split()
    slots = [name if name in inputs else "" for name in INPUTS[op]]
    types = dict.fromkeys(("w", "w2"), TensorProto.UINT8)
    graph = helper.make_graph(
        [helper.make_node(op, slots, outputs, domain="opstage.tuned", **attributes)],
        "tuned",
        *(
            [helper.make_tensor_value_info(n, types.get(n, TensorProto.FLOAT), None) for n in names]
            for names in (inputs, outputs)
        ),
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("opstage.tuned", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


async def load(runtime, op, inputs, outputs="y", **attributes):
    """A function that runs one node."""
    model = await runtime.load(one_node(op, inputs, outputs, **attributes))
    inputs, outputs = inputs.split(), outputs.split()

    async def run(*values):
        answer = await model.run(dict(zip(inputs, values, strict=True)))
        return answer["y"] if len(outputs) == 1 else [answer[name] for name in outputs]

    return run


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def weights(random, inputs, outputs):
    """They keep the size of what they multiply."""
    return normal(random, inputs, outputs) / np.float32(math.sqrt(inputs))


def norm(x, scale, bias=0, *, rms=False, epsilon=1e-5):
    x = x.astype(float)
    x = x if rms else x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale + bias


def attention(q, k, v, mask, heads, scale=None):
    """The result, and the probabilities."""
    shape, size = q.shape, q.shape[2] // heads
    q, k, v = (x.astype(float).reshape(*x.shape[:2], heads, size).swapaxes(1, 2) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (scale or size**-0.5) + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    probabilities = powers / powers.sum(-1, keepdims=True)
    return (probabilities @ v).swapaxes(1, 2).reshape(shape), probabilities


def assert_close(got, expected, tolerance):
    assert got.shape == expected.shape
    np.testing.assert_array_less(abs(got - expected), np.broadcast_to(tolerance, got.shape))


def assert_same_bits(got, expected):
    np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32), strict=True)
