"""The models of the stress benchmark. All use demo::Sign, and no two versions answer alike."""

import os
import sys
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import anyio
import numpy as np
import onnx.parser

import opstage

SOURCE = Path(__file__).with_name("stress_op.cpp")
BATCHING = opstage.Batching(max_size=8, row_wise=["demo::Sign"])
BUILDS = 1, 2
PYTHON = 3
BALLAST = 64 << 10
PACKED = 100
"""What the op adds to its mark when it gets its state from a package."""
SPECIALIZED = BUILDS[0]
"""The build that has a static kernel, for one row."""


class Mode(IntEnum):
    """What a row asks of the op, as in `stress_op.cpp`."""

    PLAIN, LAUNCH, BACKGROUND, SLOW, FAIL, CRASH = range(6)


@opstage.op("demo", "Sign", "float32 -> float32")
class Sign:
    def execute(self, ctx):
        x = ctx.input(0)
        y = ctx.output(0, x.shape)
        modes = x[:, 1].tolist()

        def answer():
            y[:] = 0, PYTHON, 0, 0
            y[:, 0] = x[:, 0]

        if Mode.FAIL in modes:
            raise ValueError("asked to fail")
        if Mode.CRASH in modes:
            os._exit(70)
        ctx.launch(ctx.attached_stream("answers") if Mode.LAUNCH in modes else ctx.stream(), answer)


def graph(serial):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "demo": 1]>
        g (float[n, 4] x) => (float[n, 4] y) <float[4] serial = {{0, 0, {serial}, 0}}> {{
            signed = demo.Sign(x)
            y = Add(signed, serial)
        }}""").SerializeToString()


def with_ballast(source):
    """The same model, with `BALLAST` more bytes of weights."""
    model = onnx.load_from_string(source)
    ballast = onnx.numpy_helper.from_array(np.ones(BALLAST, np.uint8), "ballast")
    model.graph.initializer.append(ballast)
    return model.SerializeToString()


def rows(ticket, count=1, mode=Mode.PLAIN):
    return np.array([(ticket + row, int(mode), 0, 0) for row in range(count)], np.float32)


class Recipe(NamedTuple):
    """One version of a model: how to load it, and what its answers must say."""

    source: bytes | Path
    options: dict
    mark: int
    serial: int


class Pantry:
    """The libraries, packages and kernel folders that recipes use."""

    def __init__(self, folder):
        self.libraries = {n: opstage.build_ops(SOURCE, [f"-DBUILD={n}"]) for n in BUILDS}
        self.packages = {n: Path(folder, f"{n}.opstage") for n in BUILDS}
        self.kernels, self.no_kernels = Path(folder, "kernels"), Path(folder, "empty")
        self.no_kernels.mkdir()
        self.cache = Path(folder, "cache")
        """For the runs, which prune it. The libraries are in the usual one."""
        anyio.run(self._stock, Path(folder, "profile.json"))

    async def _stock(self, profile):
        for build, path in self.packages.items():
            await opstage.pack(graph(-build), ops=[self.libraries[build]], output=path)
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(graph(0), ops=[self.libraries[SPECIALIZED]])
            await model.run({"x": rows(0)})
            await model.save_shape_profile(profile)
        command = "-m", "opstage", "specialize", SOURCE, "--profile", profile, "-o", self.kernels
        await anyio.run_process([sys.executable, *command, f"--flags=-DBUILD={SPECIALIZED}"])

    def recipe(self, random, serial, isolate):
        """It gives every option, since a swap keeps those that are left out."""
        build = random.choice(BUILDS)
        source, ops, mark, serial = random.choices(
            [
                (graph(serial), [self.libraries[build]], build, serial),
                (self.packages[build], [], build + PACKED, -build),
                (graph(serial), [Sign], PYTHON, serial),
            ],
            weights=(20, 10, 1),
        )[0]
        form = random.choices(("plain", "batched", "static"), weights=(4, 1, 1))[0]
        options = {
            "ops": ops,
            "trust": True,
            "isolate": isolate,
            "batching": BATCHING if form == "batched" else None,
            "static_shapes": {"x": (1, 4)} if form == "static" else None,
            "max_queue": random.choices((2, 16, 1024), weights=(1, 1, 6))[0],
            "warmup": random.choice((None, {"x": rows(0, 1, Mode.BACKGROUND)})),
        }
        return Recipe(source, options, mark, serial)
