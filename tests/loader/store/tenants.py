"""Models that are large enough for the store, and ways to look at what holds their weights."""

import os
import re
from pathlib import Path

import numpy as np
import onnx

import opstage
from tests.loader.graphs import noise, parse, run

WIDTH = 512
MATRIX = WIDTH * WIDTH * 4
INPUTS = {"ids": np.array([3, 500, 7])}
_TEXT = """g (int64[n] ids) => (float[n, 512] y) {
    e = Gather(table, ids)  a = MatMul(e, first)  b = MatMul(a, second)  y = MatMul(b, last)
}"""


def tenant(number=0, base=0):
    """Four matrices. Tenants of one base differ only in the last."""
    seeds = {
        "table": (base, 0),
        "first": (base, 1),
        "second": (base, 2),
        "last": (base, 3, number + 1),
    }
    return parse(_TEXT, **{name: noise(WIDTH, WIDTH, seed=seed) for name, seed in seeds.items()})


def saved(path, model, **options):
    onnx.save(model, path, **options)
    return path


def expected(model):
    return run(model, **INPUTS)[0]


async def answer(source, inputs=INPUTS, **options):
    """From a runtime of its own, which has only the cache to go on."""
    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(source, **options)
        return next(iter((await model.run(inputs)).values()))


def files(*folders):
    return [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]


def disk(*folders):
    """The bytes in these folders, with each file once however many names it has."""
    return sum({(s := path.stat()).st_ino: s.st_size for path in files(*folders)}.values())


def mapped(process="self"):
    """The inode of each mapping of a blob."""
    text = Path(f"/proc/{process}/maps").read_text()
    return sorted(re.findall(r" (\d+) +/.*/[0-9a-f]{64}-[0-9a-f]{16}", text))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def forbid(monkeypatch, *targets):
    def refuse(target, *_, **__):
        raise AssertionError(f"{target} was called")

    for target in targets:
        monkeypatch.setattr(target, lambda *_, target=target, **__: refuse(target))
