"""Export an architecture with TorchScript's exporter and with dynamo's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from bench.survey.cases import Case, Traffic, cached

EXPORTERS = ("torchscript", "dynamo")
OPSET = 18


class Architecture(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    """Makes a module that takes the traffic's inputs in order, and gives a tensor or a tuple."""
    traffic: Traffic


class Net(nn.Module):
    """A module made of a function, which is given the module and its inputs, and named parts."""

    def __init__(self, function: Callable[..., Any], **parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(self, *inputs)


def exported(architecture: Architecture, exporter: str, folder: Path) -> Case:
    """The architecture's file in the folder, which is written unless it is there."""
    path = folder / f"{architecture.name}.{exporter}.onnx"
    cached(path, partial(_export, architecture, exporter))
    return Case(architecture.name, exporter, path, architecture.traffic)


def _export(architecture: Architecture, exporter: str, path: Path) -> None:
    traffic = architecture.traffic
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = Net(lambda net, *inputs: net.model(*inputs), model=architecture.build()).eval()

    # Two examples with other sizes on every axis show which of the outputs' axes follow which.
    sizes = [
        {"batch": 3 + n} | {axis: choices[-1 - n] for axis, choices in traffic.axes().items()}
        for n in range(2)
    ]
    random = np.random.default_rng(0)
    examples = [tuple(map(torch.from_numpy, traffic.request(random, s).values())) for s in sizes]
    results = [module(*example) for example in examples]
    first, second = (result if isinstance(result, tuple) else (result,) for result in results)
    names = {(sizes[0][axis], sizes[1][axis]): axis for axis in sizes[0]}
    outputs = {
        f"output{number}": {
            index: names.get(pair, f"output{number}_{index}")
            for index, pair in enumerate(zip(a.shape, b.shape, strict=True))
            if pair[0] != pair[1]
        }
        for number, (a, b) in enumerate(zip(first, second, strict=True))
    }
    inputs = {
        name: {index: axis for index, axis in enumerate(spec.shape) if isinstance(axis, str)}
        for name, spec in traffic.inputs.items()
    }

    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(inputs.values()),), "external_data": False}
    else:
        options = {"dynamic_axes": inputs | outputs}
    torch.onnx.export(
        module,
        examples[0],
        path,
        dynamo=exporter == "dynamo",
        input_names=list(inputs),
        output_names=list(outputs),
        opset_version=OPSET,
        verbose=False,
        **options,
    )
