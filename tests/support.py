"""Small real models and op libraries, for tests in any folder."""

import tempfile
import threading
from pathlib import Path

import anyio
import numpy as np
import onnx

import opstage
from opstage.loader.hub import local_path

X = np.arange(4, dtype=np.float32)


def build(text, *flags, suffix=".cpp"):
    """The cached op library that this source makes."""
    header = "op.hpp" if suffix != ".c" else "op.h"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"op{suffix}")
        source.write_text(f"#include <opstage/{header}>\n{text}")
        return opstage.build_ops(source, [str(flag) for flag in flags])


def scale_library(bias=0):
    """demo::Scale, which gives `factor * x + bias`. Each bias is a different library."""
    return build(
        """
        struct Scale {
          float factor;
          explicit Scale(const opstage::Attributes& attrs)
              : factor(attrs.get<float>("factor", 1.0f)) {}
          void execute(opstage::Context& ctx) {
            auto x = ctx.input<float>(0);
            auto y = ctx.output<float>(0, x.shape());
            for (size_t i = 0; i < x.size(); ++i) y[i] = factor * x[i] + BIAS;
          }
        };
        OPSTAGE_OP(Scale, "demo", "Scale", "float32 -> float32");
        """,
        f"-DBIAS={bias}",
    )


def one_op(name="Scale", signature="float32 -> float32", **attrs):
    """A model that is one node of a `demo` op."""
    return opstage.op_model("demo", name, signature, attrs)


def model_of(graph, opset=21):
    """A model's bytes, from a graph in ONNX's text syntax."""
    imports = f'"" : {opset}, "demo" : 1, "ai.onnx.ml" : 3, "com.microsoft" : 1'
    text = f"<ir_version: 10, opset_import: [{imports}]>\n{graph}"
    return onnx.parser.parse_model(text).SerializeToString()


NEG = model_of("neg (float[n] x) => (float[n] y) { y = Neg(x) }")


class Gate:
    """demo::Gate, a Python op that copies its input once the test lets it."""

    def __init__(self):
        self.entered = 0
        self.left = 0
        self._opened = threading.Event()
        gate = self

        @opstage.op("demo", "Gate", "float32 -> float32", thread_safe=True)
        class Op:
            def execute(self, ctx):
                gate.entered += 1
                assert gate._opened.wait(60), "the test never opened the gate"
                x = ctx.input(0)
                ctx.output(0, x.shape)[...] = x
                gate.left += 1

        self.op = Op
        self.model = one_op("Gate")

    def open(self):
        self._opened.set()


async def until(condition, timeout=20):
    """Wait for something that a thread or another process will bring about."""
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.002)


def minilm(file="onnx/model.onnx"):
    """A file of Xenova/all-MiniLM-L6-v2, from Hugging Face."""
    return local_path(f"hf://Xenova/all-MiniLM-L6-v2/{file}")
