"""Convolutions, pooling and resampling, whose first axis is a list of separate images."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from opstage.loader.proof.dims import (
    Dim,
    Poly,
    Shape,
    as_size,
    ceil_divide,
    derived,
    floor_divide,
    product,
)
from opstage.loader.proof.facts import Fact, Item
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, position, straight


def _windows(step: Step, sizes: Shape, kernel: Sequence[Dim]) -> list[Dim]:
    """How many places a kernel takes along each axis."""
    rank = len(sizes)
    strides, dilations = (step.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    mode = step.attribute("auto_pad", "NOTSET")
    pads = (mode != "VALID" and step.attribute("pads")) or [0] * 2 * rank
    counts = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        room = size + pads[axis] + pads[rank + axis] - (kernel[axis] - 1) * dilations[axis] - 1
        if mode.startswith("SAME"):
            # ONNX Runtime's pooling pads too little for a dilated kernel.
            count = ceil_divide(size, stride) if dilations[axis] == 1 else step.some_size()
        elif not step.attribute("ceil_mode") or stride == 1:
            count = floor_divide(room, stride) + 1
        elif isinstance(room, int):
            count = -(-room // stride) + 1
            count -= (count - 1) * stride >= size + pads[axis]  # None starts in the padding.
        else:
            count = derived("pooled", size, room, stride, pads[axis], low=1)
        counts.append(as_size(count, 1))
    return counts


@rule("Conv ConvInteger QLinearConv DeformConv", ms="FusedConv")
def _conv(step: Step) -> Fact:
    weights = step.shape(3 if step.op == "QLinearConv" else 1)
    image = step.shape(0, rank=len(weights))
    shape = (image[0], weights[0], *_windows(step, image[2:], weights[2:]))
    per_image = {"DeformConv": (0, 2, 4), "FusedConv": (0, 3)}.get(step.op, (0,))
    routes: dict[int, Route] = {index: [0] for index in per_image if step.has(index)}
    return step.carry(shape, routes, TensorProto.INT32 if step.op == "ConvInteger" else None)


@rule("ConvTranspose")
def _conv_transpose(step: Step) -> Fact:
    weights = step.shape(1)
    image, rank = step.shape(0, rank=len(weights)), len(weights) - 2
    strides, dilations = (step.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads, extra = (step.attribute(name) or [0] * 2 * rank for name in ("pads", "output_padding"))
    sizes = []
    for axis, (size, kernel) in enumerate(zip(image[2:], weights[2:], strict=True)):
        full = (size - 1) * strides[axis] + (kernel - 1) * dilations[axis] + 1 + extra[axis]
        if step.attribute("auto_pad", "NOTSET").startswith("SAME"):
            sizes.append(size * strides[axis])
        else:
            sizes.append(as_size(full - pads[axis] - pads[rank + axis], 1))
    sizes = step.attribute("output_shape", sizes)[-rank:]
    return step.carry((image[0], weights[1] * step.attribute("group", 1), *sizes), {0: [0]})


@rule(
    "AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool GlobalMaxPool",
    ms="QLinearAveragePool QLinearGlobalAveragePool",
)
def _pool(step: Step) -> list[Fact]:
    image, last = step.shape(), step.attribute("channels_last")
    sizes = image[1:-1] if last else image[2:]
    kernel = step.attribute("kernel_shape")
    counts = _windows(step, sizes, kernel) if kernel else [1] * len(sizes)
    if last:
        return [step.carry((image[0], *counts, image[-1]), {0: [0]})]
    made = step.carry((*image[:2], *counts), {0: [0, 1]})
    if len(step.node.output) == 1:
        return [made]
    # MaxPool's indices count from the start of the whole batch.
    if made.axis is None:
        return [made, Fact(TensorProto.INT64, made.shape, made.marks)]
    if made.axis == 0 and made.outer == 1 and (inner := made.inner) is not None:
        stride = inner * product(image[1:])
        return [
            made,
            Fact(TensorProto.INT64, made.shape, made.marks, 0, 1, stride, (0, stride - 1)),
        ]
    return [made]


@rule("InstanceNormalization")
def _instance_norm(step: Step) -> Fact:
    return step.carry(step.shape(), {0: [0, 1], 1: [1], 2: [1]})


@rule("GroupNormalization LRN", ms="GroupNorm")
def _within_image(step: Step) -> Fact:
    return step.carry(step.shape(), {0: [0]})


@rule(ms="BiasSplitGelu")
def _split_gelu(step: Step) -> Fact:
    *rest, width = step.shape()
    return step.carry((*rest, floor_divide(width, 2)), {0: range(len(rest))})


@rule("DepthToSpace SpaceToDepth")
def _shuffle(step: Step) -> Fact:
    count, channels, *sizes = step.shape(0, rank=4)
    block = step.attribute("blocksize")
    if step.op == "DepthToSpace":
        shape = (count, floor_divide(channels, block**2), *(size * block for size in sizes))
    else:
        shape = (count, channels * block**2, *(floor_divide(size, block) for size in sizes))
    return step.carry(shape, {0: [0]})


@rule("GridSample", ms="GridSample")
def _grid_sample(step: Step) -> Fact:
    image, grid = step.shape(0), step.shape(1)
    routes: dict[int, Route] = {0: [0, 1], 1: [0, *range(2, len(grid))]}
    return step.carry((*image[:2], *grid[1:-1]), routes)


@rule("AffineGrid")
def _affine_grid(step: Step) -> Fact:
    count, _, *sizes = map(as_size, step.sizes(1))
    return step.without(1).carry((count, *sizes, len(sizes)), {0: [0]})


@rule("Col2Im")
def _col2im(step: Step) -> Fact:
    count, depth, _ = step.shape(0, rank=3)
    channels = floor_divide(depth, product(step.sizes(2)))
    return step.carry((count, channels, *map(as_size, step.sizes(1))), {0: [0]})


@rule("Resize Upsample")
def _resize(step: Step) -> Fact:
    before = step.shape()
    old = step.op == "Upsample" or step.opset < 11
    scales, sizes = step.items(1 if old else 2, "scales"), step.sizes(3)
    axes = [position(axis, len(before)) for axis in step.attribute("axes", range(len(before)))]
    mode = step.attribute("coordinate_transformation_mode")
    rounds_up = "ceil" in step.attribute("nearest_mode", "")
    # These can shift or scale an axis whose size seems to stay the same.
    shifts = mode == "tf_crop_and_resize" or (mode == "tf_half_pixel_for_nn" and rounds_up)
    shifts |= mode == "tf_half_pixel_for_nn" and step.attribute("mode", "nearest") != "nearest"
    stretches = step.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    shape, changed = list(before), []
    for axis, wanted in zip(axes, sizes or scales, strict=True):
        if not sizes:
            shape[axis] = _scaled(before[axis], wanted)
        elif stretches:
            shape[axis] = as_size(sizes[axes.index(axis)])
        else:
            shape[axis] = derived("fitted", axis, *sizes, *(before[a] for a in axes), low=0)
        if shifts or shape[axis] != before[axis] or not (sizes or wanted == 1):
            changed.append(axis)
            if axis in step[0].row_axes and (shifts or isinstance(wanted, Poly)):
                raise Unproved
    step = step.without(1) if old else step.without(2, 3)
    return step.carry(shape, {0: straight(len(shape), changed)})


def _scaled(size: Dim, scale: Item) -> Dim:
    if isinstance(scale, int | float) and scale % 1 == 0:
        return size * int(scale)
    if isinstance(size, int) and isinstance(scale, float):
        return int(np.float32(size) * np.float32(scale))
    return derived("scaled", size, scale, low=0)
