"""Read a model's inputs from `.npy`, `.npz` and JSON files, and write its outputs."""

import json
import math
import sys
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from opstage.loader.files import atomically
from opstage.values import ValueInfo, describe

SUFFIXES = (".json", ".npy", ".npz")
_NUMPY_MAGIC = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")

Given = list[tuple[str | None, Any]]
"""Values with their names; None for one that came without."""


def read_inputs(arguments: Iterable[str]) -> Given:
    """Each argument is `FILE` or `NAME=FILE`; `-` is JSON on standard input."""
    given: Given = []
    for argument in arguments:
        name, file = None, argument
        if "=" in argument and not Path(argument).exists():
            name, file = argument.split("=", 1)
        value = _read(file)
        given += value.items() if name is None and isinstance(value, dict) else [(name, value)]
    return given


def name_inputs(given: Given, infos: Sequence[ValueInfo]) -> dict[str, Any]:
    """The inputs by name. A value without a name goes to the only input that still needs one."""
    known, named = {info.name: info for info in infos}, {name for name, _ in given}
    free = [info.name for info in infos if not info.optional and info.name not in named]
    inputs = {}
    for name, value in given:
        if name is None and len(free) != 1:
            raise ValueError(
                f"say which input each file is, as NAME=FILE; the model takes {describe(infos)}"
            )
        key = free[0] if name is None else name
        if key in inputs:
            raise ValueError(f"input {key!r} is given twice")
        inputs[key] = _restore(value, known[key]) if key in known else value
    return inputs


def to_json(outputs: Mapping[str, Any]) -> str:
    """One object, an output a line. NaN and infinity are spelt as Python and JavaScript do."""
    lines = (
        f"  {json.dumps(name)}: {json.dumps(value, default=_plain)}"
        for name, value in outputs.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}"


def write_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    with atomically(path) as file:
        if path.suffix.lower() == ".json":
            file.write(f"{to_json(outputs)}\n".encode())
        elif path.suffix.lower() == ".npy":
            if len(outputs) != 1:
                raise ValueError(
                    f"a .npy file holds one array, and there are {', '.join(map(repr, outputs))}; "
                    "write a .npz file, or choose one with --only"
                )
            np.save(file, _storable(*next(iter(outputs.items()))))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez has names of its own.
                for name, value in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, _storable(name, value))


def _read(file: str) -> Any:
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    label = "standard input" if file == "-" else file
    if not data:
        raise ValueError(f"{label} is empty")
    try:
        if data.startswith(_NUMPY_MAGIC) or file.lower().endswith((".npy", ".npz")):
            if not data.startswith(_NUMPY_MAGIC):
                raise ValueError("it is not a file that numpy.save or numpy.savez wrote")
            loaded = np.load(BytesIO(data))
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        return json.loads(data, object_pairs_hook=_object, parse_float=_float)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{label} is not .npy, .npz or valid JSON: {error}") from None
    except Exception as error:  # numpy passes on those of zipfile, zlib, tokenize and more.
        raise ValueError(f"cannot read {label}: {error}") from None


def _object(pairs: Collection[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"it has the key {key!r} twice")
        result[key] = value
    return result


def _float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{text} is out of range; infinity is spelt Infinity")
    return value


def _restore(value: Any, info: ValueInfo) -> Any:
    """Put back what a format cannot say: numpy has no name for bfloat16, nor JSON integer keys."""
    if isinstance(value, np.ndarray) and info.dtype is not None and info.dtype.isbuiltin == 2:
        raw = np.dtype((np.void, info.dtype.itemsize))
        return value.view(info.dtype) if value.dtype == raw else value
    if isinstance(value, dict) and info.kind == "map" and info.element != "string":
        return {int(k) if k.removeprefix("-").isdecimal() else k: v for k, v in value.items()}
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, complex):
        raise ValueError("JSON has no complex numbers; write a .npz file with --output")
    return value.tolist()


def _storable(name: str, value: Any) -> Any:
    """An array that numpy saves without a pickle."""
    if not isinstance(value, np.ndarray):
        raise ValueError(f"output {name!r} is not a tensor; write a .json file instead")
    if value.dtype.isbuiltin == 2:
        return value.view((np.void, value.dtype.itemsize))
    if value.dtype == object and (value.astype(str) != value).any():
        raise ValueError(f"numpy would drop NULs that end {name!r}'s strings; write a .json file")
    return value.astype(str) if value.dtype == object else value
