"""A directory of static kernels, and which of them fit a model. Runs none of their code.

docs/static-kernels.md is the format.
"""

import functools
import hashlib
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.documents import Digest, LaterFormatError, check_limit, read_document
from opstage.loader.files import open_reader
from opstage.loader.libraries.bundle import Bundle, make_bundle
from opstage.loader.libraries.elf import Elf
from opstage.loader.ops.registry import BoundNode
from opstage.loader.static.profile import OpCall, canonical, constants_of, origins_of
from opstage.text import readable

FORMAT = 1
SUFFIX = ".kernel.json"
MAX_KERNELS = 1024
MAX_MANIFEST_BYTES = 4 << 20
MAX_BYTES = 1 << 30
"""For all of a directory's kernels together."""

Fault = Literal["stale", "corrupt", "unsupported", "duplicate"]

# The flags that stand for instructions which a compiler may use. ARM lists little else.
_INSTRUCTIONS = re.compile(
    r"3dnow|abm|adx|aes|amx|apx|avx|bmi|cx16|f16c|fma|gfni|lahf_lm|movbe|pclmul|pni|popcnt|rdrand"
    r"|rdseed|sha|ss?se\d?|tbm|vaes|vpclmul|xop"
)


class BuiltFrom(msgspec.Struct, frozen=True):
    """For people: nothing is decided by it."""

    files: dict[str, Digest]
    """The SHA-256 of each source, and of each header that is not the system's."""
    compiler: str
    """The first line of its `--version`."""
    flags: tuple[str, ...]


class KernelManifest(msgspec.Struct, frozen=True):
    format: int
    file: Annotated[str, msgspec.Meta(pattern=r"\A[^/\x00]+\.so\Z")]
    sha256: Digest
    signature: OpCall
    libraries: tuple[Digest, ...]
    """The fingerprint of each library that the kernel's source is known to make."""
    abi: int
    machine: str
    cpu_features: tuple[str, ...]
    built_from: BuiltFrom


class Kernel(msgspec.Struct, frozen=True):
    """A kernel that is intact, and that this machine can run."""

    path: str
    call: OpCall
    libraries: tuple[str, ...]
    data: bytes


class Rejected(msgspec.Struct, frozen=True):
    """A kernel that is not used, and why."""

    path: str
    kind: Fault
    reason: str


class Match(msgspec.Struct, frozen=True):
    """A kernel, ready to be leased, and the nodes that it is for."""

    kernel: Kernel
    bundle: Bundle
    nodes: list[BoundNode]


def seal(call: OpCall, libraries: Sequence[str], features: Sequence[str]) -> str:
    """The kernel's soname, which shows that a manifest is the one that it was built with."""
    claims = call.key() + canonical([sorted(libraries), sorted(features)])
    return f"opstage-kernel-{hashlib.sha256(claims).hexdigest()}"


@functools.cache
def cpu_features() -> tuple[str, ...]:
    """This processor's instruction sets, by the names that Linux has for them."""
    found = re.search(r"^(flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    names = set(found[2].split()) - {"cpuid", "evtstrm"} if found else set()
    return tuple(
        sorted(filter(_INSTRUCTIONS.match, names) if found and found[1] == "flags" else names)
    )


def read_manifest(path: str) -> KernelManifest:
    return read_document("its manifest", path, KernelManifest, FORMAT, MAX_MANIFEST_BYTES)


def scan(directory: str) -> tuple[list[Kernel], list[Rejected]]:
    """Read every kernel, so that the directory is not needed again. Blocks."""
    label, folder = f"kernel directory {directory!r}", os.path.realpath(directory)
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    manifests = [name for name in names if name.endswith(SUFFIX)]
    check_limit(label, "kernels", len(manifests), MAX_KERNELS)
    orphans = {name for name in names if name.endswith(".so")}
    kernels, rejected, room = [], [], MAX_BYTES
    for name in manifests:
        path = os.path.join(directory, name)
        try:
            manifest = read_manifest(os.path.join(folder, name))
            orphans.discard(manifest.file)
            path = os.path.join(directory, manifest.file)
            if lack := _lack(manifest):
                rejected.append(reject(path, "unsupported", lack))
                continue
            data = _read_kernel(os.path.join(folder, manifest.file), manifest, room)
        except LoadError as error:
            orphans -= {file for file in orphans if file.startswith(name.removesuffix(SUFFIX))}
            later = isinstance(error, LaterFormatError)
            rejected.append(reject(path, "unsupported" if later else "corrupt", str(error)))
        else:
            room -= len(data)
            kernels.append(Kernel(path, manifest.signature, manifest.libraries, data))
    for name in sorted(orphans):
        why = f"no *{SUFFIX} lists it; make kernels with `opstage specialize`"
        rejected.append(reject(os.path.join(directory, name), "corrupt", why))
    return kernels, rejected


def match(
    kernels: Iterable[Kernel], nodes: Iterable[BoundNode], bundles: Sequence[Bundle]
) -> tuple[list[Match], list[Rejected]]:
    """Pair kernels with one model's nodes. One that is for none of its ops is left out. Blocks."""
    by_op: dict[tuple[str, str], list[tuple[BoundNode, bytes]]] = defaultdict(list)
    for node in nodes:
        if node.offer.digest:
            attributes = canonical(constants_of(node.attributes))
            by_op[node.offer.domain, node.offer.name].append((node, attributes))
    origins, libraries = origins_of(bundles), {bundle.digest: bundle for bundle in bundles}
    matches, rejected = [], []
    first: dict[bytes, Kernel] = {}
    for kernel in kernels:
        call = kernel.call
        if not (candidates := by_op.get((call.domain, call.name))):
            continue
        library = libraries[candidates[0][0].offer.digest or ""]
        attributes = canonical(call.attributes)
        fitting = [node for node, theirs in candidates if theirs == attributes]
        if origins[library.digest].fingerprint not in kernel.libraries:
            why = (
                f"it was built for other code than library {library.name} has; run `opstage "
                "specialize` with that library's source, compiler and flags"
            )
            rejected.append(reject(kernel.path, "stale", why))
        elif fitting and first.setdefault(call.key(), kernel) is not kernel:
            why = f"{first[call.key()].path} is for the same call shape; remove one"
            rejected.append(reject(kernel.path, "duplicate", why))
        elif fitting:
            try:
                matches.append(Match(kernel, _bundle(kernel, library), fitting))
            except LoadError as error:
                rejected.append(reject(kernel.path, "corrupt", str(error)))
    return matches, rejected


def find_op(found: Match, handle: _core.Library) -> _core.Op:
    """The kernel's op, if it can execute on the generic op's instances. Runs its code."""
    offer = found.nodes[0].offer
    assert isinstance(offer.op, _core.Op)
    for op in handle.ops():
        if (op.domain, op.name, op.signature) == (offer.domain, offer.name, offer.op.signature):
            if op.layout != offer.op.layout:
                raise LoadError(
                    f"its op's size and alignment are {op.layout}, and those in {offer.origin} are "
                    f"{offer.op.layout}; members must not depend on shapes or on the processor"
                )
            return op
    raise LoadError(f"it does not define op {offer} as {offer.origin} does")


def reject(path: str, kind: Fault, why: str) -> Rejected:
    return Rejected(path, kind, f"{kind}: {why}")


def _lack(manifest: KernelManifest) -> str | None:
    again = "run `opstage specialize` on this machine"
    if manifest.machine != platform.machine():
        return f"it is for the {manifest.machine} architecture, not {platform.machine()}; {again}"
    if missing := sorted(set(manifest.cpu_features) - set(cpu_features())):
        return f"it needs CPU features that this processor lacks ({', '.join(missing)}); {again}"
    if manifest.abi > _core.ABI_VERSION:
        return f"it is for op ABI {manifest.abi}, and this opstage has {_core.ABI_VERSION}; {again}"
    return None


def _read_kernel(path: str, manifest: KernelManifest, room: int) -> bytes:
    with open_reader("its library", path) as reader:
        check_limit("the directory", "bytes of kernels", MAX_BYTES - room + reader.size, MAX_BYTES)
        data = reader.read(0, reader.size)
    again = "run `opstage specialize` again"
    if hashlib.sha256(data).hexdigest() != manifest.sha256:
        raise LoadError(f"it does not have the SHA-256 digest that its manifest lists; {again}")
    sealed = seal(manifest.signature, manifest.libraries, manifest.cpu_features)
    if Elf(data, manifest.file).soname != sealed:
        raise LoadError(f"its manifest was changed after it was built; {again}")
    return data


def _bundle(kernel: Kernel, library: Bundle) -> Bundle:
    """The kernel, with those of its library's private dependencies that it needs."""
    spare = {part.name: part.data for part in library.parts[1:]}
    parts = [(readable(os.path.basename(kernel.path)), kernel.data)]
    for name, data in parts:
        for needed in map(os.path.basename, Elf(data, name).needed):
            if needed in spare:
                parts.append((needed, spare.pop(needed)))
    return make_bundle(parts, library.keep_loaded)
