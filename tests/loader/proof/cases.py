"""Short graphs, what the proof says of them, and what ONNX Runtime really does with a batch."""

import ast
import re

import numpy as np
from onnx import helper

from opstage import Batching
from opstage.errors import LoadError
from opstage.loader.graph.shapes import read_signature
from opstage.loader.proof.verdict import check_batchable
from tests.loader.graphs import noise, parse, session

ROWS = 3
SIZES = {"n": ROWS, "t": 5, "p": 2}
_LITERAL = re.compile(r"\$(\[[^]]*\]|\([^)]*\)|[-\w.]+)(?::(\w+))?")


def graph(body, inputs="float[n, 4] x", outputs="float[] y", opset=21, functions=""):
    """In the body, `$2` and `$[0.5, 1.0]` are constants, and `$(4, 3)` is noise of that shape.

    A suffix such as `:int32` gives the type. `$END` and `$START` are the ends of a slice.
    """
    constants = {}

    def name(match):
        value = ast.literal_eval(
            match[1].replace("END", str(2**63 - 1)).replace("START", str(-(2**63)))
        )
        array = noise(*value, seed=len(constants)) if isinstance(value, tuple) else np.array(value)
        if isinstance(value, tuple) and match[2]:
            array = np.abs(array * 20)
        dtype = match[2] or (np.float32 if array.dtype == float else array.dtype)
        constants[f"const{len(constants)}"] = array.astype(dtype)
        return f"const{len(constants) - 1}"

    text = f"g ({inputs}) => ({outputs}) {{ {_LITERAL.sub(name, body)} }} {functions}"
    model = parse(text, opset, **constants)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def verdict(model, custom=None, **options):
    return check_batchable(model, read_signature(model), Batching(**options), custom or {})


def outcome(model, **options):
    try:
        return verdict(model, **options).kind
    except LoadError:
        return "refused"


def feeds(model, seed):
    random = np.random.default_rng(seed)
    made = {}
    for info in read_signature(model).inputs:
        shape = [SIZES.get(dim, dim) for dim in info.shape]
        if info.element == "string":
            texts = [" ".join("ab"[: i % 2 + 1] * (i + 1)) for i in range(np.prod(shape))]
            made[info.name] = np.array(texts, object).reshape(shape)
        elif info.element.startswith("float"):
            made[info.name] = random.standard_normal(shape).astype(info.element)
        else:
            made[info.name] = random.integers(0, 2, shape).astype(info.element)
    return made


def keeps_rows_apart(model, shared=None):
    """Whether each row of a few batches gets the answer that it gets alone."""
    run = session(model).run
    for seed in range(4):
        fixed = shared or {}
        inputs = {name: array for name, array in feeds(model, seed).items() if name not in fixed}
        alone = []
        for row in range(ROWS):
            alone.append(run(None, {k: v[row : row + 1] for k, v in inputs.items()} | fixed))
        try:
            joined = run(None, inputs | fixed)
        except Exception:
            return False
        for together, *rows in zip(joined, *alone, strict=True):
            if together.shape[:1] != (ROWS,):
                return False
            for own, row in zip(np.split(together, ROWS), rows, strict=True):
                if own.shape != row.shape or not _close(own, row):
                    return False
    return True


def _close(one, other):
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)
