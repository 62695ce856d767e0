"""Small models for the loader's tests, and plain ONNX Runtime to check them against."""

import os

import numpy as np
import onnx.parser
from onnx import numpy_helper

from opstage.loader.hub import local_path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def parse(text, opset=21, **weights):
    """A model from ONNX's text syntax, with these arrays as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def session(model):
    import onnxruntime

    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def run(model, **inputs):
    return session(model).run(None, inputs)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def minilm(name="model"):
    return local_path(f"hf://Xenova/all-MiniLM-L6-v2/onnx/{name}.onnx")


def piper():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return local_path(f"hf://rhasspy/piper-voices/{name}")
