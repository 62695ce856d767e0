"""Key a note by all that it depends on."""

import os
import platform
import re
from functools import cache
from pathlib import Path

import msgspec
import onnx
from blake3 import blake3
from xxhash import xxh3_128_hexdigest

from opstage import _core
from opstage.loader.store.blobs import name_of


def key_of(kind: str, *parts: object) -> str:
    """Besides these, every note depends on the code that worked it out."""
    content = msgspec.msgpack.encode((_our_code(), parts), order="sorted")
    return f"{kind}-{blake3(content).hexdigest()}"


def engine_identity(environment: _core.Environment, library: Path) -> list[str]:
    """What decides how ONNX Runtime optimises a graph here. Machines may share a cache."""
    settings = sorted(
        f"{name}={value!r}"
        for name, value in os.environ.items()
        if name.startswith(("ORT_", "MLAS_")) and name != "ORT_DISABLE_TELEMETRY"
    )
    return [environment.build(), _checksum(library), *processor(), *settings]


@cache
def processor() -> list[str]:
    """The CPU's kind and its features."""
    with open("/proc/cpuinfo") as file:
        first = file.read(16384)  # The whole is slow to make, on a large machine.
    facts = re.findall(
        r"^(?:flags|Features|vendor_id|model|cpu family|CPU part)\s*:.*", first, re.M
    )
    return [platform.machine(), *dict.fromkeys(facts)]


@cache
def _checksum(path: Path) -> str:
    blob = _core.Blob(str(path))
    return xxh3_128_hexdigest(blob.view())


@cache
def _our_code() -> list[str]:
    """A version number would miss an edit to a checkout, such as a mended rule of the proof."""
    package = Path(__file__).absolute().parents[2]
    paths = sorted(
        os.path.join(folder, name)
        for layer in ("loader", "device", "actors/executor")
        for folder, _, names in os.walk(package / layer)
        for name in names
        if name.endswith(".py")
    )
    sources = name_of(Path(path).read_bytes() for path in paths)
    return [sources, _checksum(Path(_core.__file__)), onnx.__version__]
