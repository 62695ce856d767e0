"""Matrix products on one thread: opstage's kernels, beside ONNX Runtime's and oneDNN's.

A whole op takes and gives float32, so it includes rounding its input. Bare sums start from rounded
inputs, and are the limit for a model. For oneDNN's, install conda-forge's `onednn`, put that
environment's `lib` in LD_LIBRARY_PATH, and pass `--onednn`.
"""

import ctypes
import os
import time
from contextlib import suppress
from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import opstage
from bench import harness
from opstage import _core

SHAPES = (400, 384, 1536), (400, 1536, 384), (18, 384, 1152), (1500, 384, 384), (1, 576, 3072)
"""Rows, inputs and outputs: a batch of MiniLM's queries, one of them, Whisper and a decoder."""
FORMATS = "float32", "bf16", "int8_wide", "int8"
WORK_A_RUN = 1e9
"""A graph repeats its product up to this many multiply-adds, so that the call costs nothing."""


def main(argv):
    parser = harness.parser(__doc__, rounds=3, seconds=0.05)
    parser.add_argument("--onednn", action="store_true", help="time libdnnl.so.3 too")
    sets = _core.instruction_sets()
    parser.add_argument("--instruction-set", choices=sets, default=sets[0])
    options = parser.parse_args(argv)
    harness.run(options.loop, compare, options)


def graph(op, domain, constants, repeats, **attributes):
    def declare(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    names = [f"c{index}" for index in range(len(constants))]
    nodes = [
        helper.make_node(op, ["x", *names], [f"y{index}"], domain=domain, **attributes)
        for index in range(repeats)
    ]
    stored = list(map(numpy_helper.from_array, constants, names))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain or "com.microsoft", 1)]
    body = helper.make_graph(nodes, op, [declare("x")], [declare("y0")], stored)
    return helper.make_model(body, ir_version=10, opset_imports=opsets).SerializeToString()


def engine_ops(weight):
    """The op, domain, constants and attributes of each of ONNX Runtime's ways."""
    k, n = weight.shape
    # Seven bits, or its sums would saturate on a CPU without VNNI.
    rounded, scales = (weight * 63).astype(np.int8), np.full(n, 1 / 63, np.float32)
    ways = {
        "float32": ("MatMul", "", [weight], {}),
        "int8, one scale for the batch": (
            ("DynamicQuantizeMatMul", "com.microsoft", [rounded, scales], {})
        ),
    }
    block = 64 if k % 128 else 128
    blocks = (rounded.T + np.int16(128)).astype(np.uint8).reshape(n, -1, block)
    attributes = {"K": k, "N": n, "bits": 8, "block_size": block, "accuracy_level": 4}
    constants = [blocks, np.repeat(scales, k // block)]
    return ways | {"int8, MatMulNBits": ("MatMulNBits", "com.microsoft", constants, attributes)}


def onednn_product(format, rows, k, n):
    """A function that runs its matmul, on weights in the layout that it prefers."""
    os.environ["OMP_NUM_THREADS"] = "1"
    library, handle = ctypes.CDLL("libdnnl.so.3"), ctypes.c_void_p
    any_layout, row_major, weights_query = 1, 3, 131
    # Its codes for the types of the input, the weights and the result.
    types = {"float32": (3, 3, 3), "bf16": (2, 2, 3), "int8": (6, 5, 4)}[format]

    def make(name, *arguments):
        if getattr(library, f"dnnl_{name}")(ctypes.byref(made := handle()), *arguments):
            raise NotImplementedError(name)
        return made

    class Argument(ctypes.Structure):
        _fields_ = ("role", ctypes.c_int), ("memory", handle)

    engine = make("engine_create", 1, ctypes.c_size_t(0))
    stream = make("stream_create", engine, 1)
    shapes, layouts = ((rows, k), (k, n), (rows, n)), (row_major, any_layout, row_major)
    x, w, y = (
        make("memory_desc_create_with_tag", 2, (ctypes.c_int64 * 2)(*shape), *rest)
        for shape, *rest in zip(shapes, types, layouts, strict=True)
    )
    plan = make("matmul_primitive_desc_create", engine, x, w, None, y, None)
    library.dnnl_primitive_desc_query_md.restype = handle
    w = handle(library.dnnl_primitive_desc_query_md(plan, weights_query, 0))
    arguments = (Argument * 3)()
    for index, (role, layout) in enumerate({1: x, 33: w, 17: y}.items()):
        memory, data = make("memory_create", layout, engine, handle(-1)), handle()
        library.dnnl_memory_get_data_handle(memory, ctypes.byref(data))
        ctypes.memset(data, 0x3C, library.dnnl_memory_desc_get_size(layout))  # Normal in any type.
        arguments[index] = Argument(role, memory)
    product = make("primitive_create", plan)

    def run():
        assert library.dnnl_primitive_execute(product, stream, 3, arguments) == 0

    return run


async def rate(call, work, seconds):
    start, calls = time.process_time(), 0
    while not calls or time.process_time() < start + seconds:
        if hasattr(result := call(), "__await__"):
            await result
        calls += 1
    return calls * work / (time.process_time() - start)


async def rates(runtime, shape, options):
    (rows, k, n), work, seconds = shape, np.prod(shape), options.seconds
    random, instructions = np.random.default_rng(0), options.instruction_set
    weight = random.uniform(-1, 1, (k, n)).astype(np.float32)
    inputs = {"x": random.standard_normal((rows, k), np.float32)}
    repeats = 1 if options.quick else int(np.clip(WORK_A_RUN // work, 1, 100))
    turns = {}
    for format in FORMATS:
        packed = _core.pack_weight(weight, format, instructions)
        model = await runtime.load(
            graph("Linear", "opstage.tuned", [packed], repeats),
            session=opstage.SessionOptions(optimization="none"),
        )
        run = partial(model.run, inputs)
        turns[f"whole op: opstage, {format}"] = partial(rate, run, work * repeats, seconds)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, (op, domain, constants, attributes) in engine_ops(weight).items():
        model = graph(op, domain, constants, repeats, **attributes)
        run = partial(onnxruntime.InferenceSession(model, settings).run, None, inputs)
        turns[f"whole op: ONNX Runtime, {name}"] = partial(rate, run, work * repeats, seconds)
    for format in "float32", "bf16", "int8":
        bare = partial(_core.product_rate, format, instructions, *shape, seconds)
        turns[f"bare sums: opstage, {format}"] = bare
        with suppress(NotImplementedError):  # It has no bf16 for some CPUs.
            if options.onednn:
                run = onednn_product(format, *shape)
                turns[f"bare sums: oneDNN, {format}"] = partial(rate, run, work, seconds)
    return await harness.medians(turns, options.rounds, settle=0)


async def compare(options):
    shapes = SHAPES[2:3] if options.quick else SHAPES
    async with opstage.open_runtime(threads=1) as runtime:
        columns = [await rates(runtime, shape, options) for shape in shapes]
    harness.print_table(
        f"Billions of multiply-adds a CPU second, with {options.instruction_set}",
        ("rows x inputs x outputs", *(" x ".join(map(str, shape)) for shape in shapes)),
        [(name, *(f"{each[name] / 1e9:.0f}" for each in columns)) for name in columns[0]],
    )
