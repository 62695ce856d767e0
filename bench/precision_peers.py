"""Other engines' ways to run a model in fewer bits. Each converted file is made once."""

import importlib.util
import logging
import os
import queue
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.harness import CORES

FOLDER = Path("build/precision/peers")
BLOCK = 64
"""How many weights share a scale in MatMulNBits. It is the largest that divides every model's."""


def _made(name, write):
    if not (path := FOLDER / name / "model.onnx").exists():
        (draft := FOLDER / f"{name}.part").mkdir(parents=True, exist_ok=True)
        write(draft / path.name)
        draft.rename(path.parent)
    return path


def dynamic_int8(name, source):
    """ONNX Runtime's `quantize_dynamic`, with a scale for each column."""
    from onnxruntime.quantization import quantize_dynamic

    def write(path):
        logging.disable(logging.WARNING)  # It advises a step that only adds shapes.
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(source, path, ["MatMul"], per_channel=True, extra_options=options)
        logging.disable(logging.NOTSET)

    return _made(f"{name}-dynamic", write)


def blockwise_int8(name, source):
    """8-bit MatMulNBits that computes in int8, as onnxruntime-genai's builder writes it."""

    def write(path):
        model = onnx.load(source)
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type != "MatMul" or node.input[1] not in weights:
                continue
            tensor = weights.pop(node.input[1])
            depth, columns = tensor.dims
            blocks = numpy_helper.to_array(tensor).T.reshape(columns, -1, BLOCK)
            scales = np.maximum(np.abs(blocks).max(2, keepdims=True), 1e-30) / 127
            rounded = np.uint8(np.rint(blocks / scales) + 128)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
            node.input.append(f"{tensor.name}.scales")
            model.graph.initializer.append(numpy_helper.from_array(scales.ravel(), node.input[2]))
            node.op_type, node.domain = "MatMulNBits", "com.microsoft"
            settings = {
                "K": depth,
                "N": columns,
                "bits": 8,
                "block_size": BLOCK,
                "accuracy_level": 4,
            }
            node.attribute.extend(helper.make_attribute(*pair) for pair in settings.items())
        if all(opset.domain != "com.microsoft" for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        onnx.save(model, path)

    return _made(f"{name}-blockwise", write)


@cache
def openvino():
    """The module, or None if the `peers` extra is not installed. Neither it nor NNCF reports."""
    if not importlib.util.find_spec("openvino"):
        return None
    sys.modules["openvino_telemetry"] = None
    os.environ["NNCF_CI"] = "1"
    return importlib.import_module("openvino")


def openvino_files(name, source, examples):
    """The model as it is, calibrated to int8 on these inputs, and with int8 weights alone."""
    if not (ov := openvino()):
        return {}

    def converted(kind, convert):
        def write(path):
            import nncf

            nncf.disable_logging()
            ov.save_model(
                convert(nncf, ov.Core().read_model(source)), path.with_suffix(".xml"), False
            )
            path.touch()

        return _made(f"{name}-openvino-{kind}", write).with_suffix(".xml")

    def calibrate(nncf, model):
        settings = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(examples)}
        return nncf.quantize(model, nncf.Dataset(examples), **settings)

    return {
        "OpenVINO, default": source,
        "OpenVINO, calibrated int8": converted("calibrated", calibrate),
        "OpenVINO, int8 weights": converted("weights", lambda nncf, m: nncf.compress_weights(m)),
    }


class OpenVino:
    """It looks like an ONNX Runtime session. With `side_by_side`, each thread has a stream."""

    def __init__(self, path, side_by_side=False):
        settings = {"NUM_STREAMS": CORES if side_by_side else 1, "INFERENCE_NUM_THREADS": CORES}
        settings["PERFORMANCE_HINT"] = "THROUGHPUT" if side_by_side else "LATENCY"
        compiled = openvino().Core().compile_model(str(path), "CPU", settings)
        self._free = queue.SimpleQueue()
        for _ in range(settings["NUM_STREAMS"]):
            self._free.put(compiled.create_infer_request())

    def run(self, _, inputs):
        request = self._free.get()
        outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
        first = outputs[0].copy()
        self._free.put(request)
        return [first]
