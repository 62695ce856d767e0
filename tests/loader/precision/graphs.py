"""Small graphs with products in them, in the spellings that exporters use."""

import re

import numpy as np
import onnx

from tests.support import model_of

NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "root2": 2**0.5,
    "tiny": 1e-6,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "lowest": np.finfo(np.float32).min,
    "never": -np.inf,
}


def weighted(graph, opset=21, **given):
    """A model from its text, which uses constants without declaring them.

    `w_32x64` is a random tensor of that shape, as is `any_32`. `i_0_n1` is the integers [0, -1].
    """
    model = onnx.load_from_string(model_of(graph, opset))
    random, words = np.random.default_rng(0), dict.fromkeys(re.findall(r"\w+", graph))
    values = {name: np.float32(value) for name, value in NUMBERS.items() if name in words}
    for word in words:
        if re.fullmatch(r"i(_n?\d+)+", word):
            values[word] = np.array([int(n) for n in word.replace("n", "-").split("_")[1:]])
        elif found := re.fullmatch(r"[a-z]+_(\d+(?:x\d+)*)", word):
            shape = [int(size) for size in found[1].split("x")]
            values[word] = np.float32(random.normal(0, shape[0] ** -0.5, shape))
    for name, value in (values | given).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def block(body, inputs="", outputs=""):
    """From `x` to `y`, both of shape [b, s, 32]."""
    return f"g (float[b, s, 32] x{inputs}) => (float[b, s, 32] y{outputs}) {{ {body} }}"


def heads(name, order="0, 2, 1, 3", source="x"):
    return f"""
        {name}0 = MatMul({source}, w{name}_32x32)
        {name}1 = Add(b{name}_32, {name}0)
        {name}2 = Reshape({name}1, i_0_0_4_8)
        {name} = Transpose<perm = [{order}]>({name}2)"""


QKV = heads("q") + heads("k", "0, 2, 3, 1") + heads("v")
JOINED = """
    mixed = MatMul(p, v)
    turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(turned, i_0_0_32)
    y = MatMul(joined, wo_32x32)"""
MASK = """
    wide = Unsqueeze(mask, i_1_2)
    seen = Cast<to = 9>(wide)
    added = Where(seen, zero, lowest)"""
ENCODER = f"""
    encoder (int64[b, s] ids, int64[b, s] mask) => (float[b, s, 32] out) {{
        e = Gather(words_50x32, ids)
        x = LayerNormalization(e, ge_32, be_32)
        {QKV} {MASK}
        raw = MatMul(q, k)
        scaled = Div(raw, three)
        scores = Add(scaled, added)
        p = Softmax<axis = -1>(scores)
        {JOINED}
        sum = Add(y, x)
        h = LayerNormalization(sum, gh_32, bh_32)
        up = MatMul(h, up_32x64)
        act = Gelu(up)
        down = MatMul(act, down_64x32)
        total = Add(down, h)
        out = LayerNormalization(total, go_32, bo_32)
    }}"""
MLP = block("h = MatMul(x, up_32x64) a = Relu(h) y = MatMul(a, down_64x32)")


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
