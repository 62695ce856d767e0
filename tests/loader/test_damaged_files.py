"""Whatever is done to a package, a profile or a kernel's manifest, it is used or refused cleanly.

Each test damages a frozen file with a seeded generator. A failure names its round.
"""

import copy
import hashlib
import json
import random
import re
import subprocess
from collections import Counter
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

import opstage
from opstage import LoadError
from opstage.loader.build.compilers import language_of
from opstage.loader.documents import encode_document
from opstage.loader.packages.inspection import inspect
from opstage.loader.packages.package import inspect_package
from opstage.loader.static.kernel_header import kernel_header
from opstage.loader.static.kernels import scan
from opstage.loader.static.profile import read_profile
from tests.loader.making import FROZEN_KERNEL, FROZEN_PACKAGE, frozen_kernels, on_x86_64
from tests.loader.packages.test_package import rezip

pytestmark = pytest.mark.trio_only

ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 255, 2**31, 2**63 - 1, 2**63, -(2**63), 10**400),
    *(0.5, -0.0, 1e39, 1e308, float("nan"), float("inf")),
    *("", ".", "..", "/", "a/", "../a", "a\\b", "a\0b", "\n", "é", "\ud800", "a" * 70_000),
    *('"); //', "$ORIGIN", "%s{0}", "0" * 64, "0x7fc00000", "0x", "ff", "manifest.json", "a.so"),
    *("float32", "float64", "string", "bytes", "bool", "uint8", "uint64", "tensors"),
    *([], [[]], [None], [0], [2**62, 0, 2**62], [1] * 65, {}, {"": {}}),
]


def rounds(quick, slow):
    return pytest.mark.parametrize("count", [quick, pytest.param(slow, marks=pytest.mark.slow)])


@contextmanager
def outcome(tally, number):
    """Counts a clean refusal or a success. Anything else fails the test."""
    try:
        yield
        tally["used"] += 1
    except LoadError as error:
        tally["refused"] += 1
        str(error).encode()
    except BaseException as error:
        error.add_note(f"in round {number}")
        raise


def places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from places(tree[key])


def edit_tree(rng, tree):
    """Replace, remove, rename or repeat a member or two, anywhere in a JSON value."""
    for _ in range(rng.choice([1, 1, 2])):
        every = list(places(tree))
        (holder, key), (other, at) = rng.choice(every), rng.choice(every)
        match rng.randrange(6):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[at])
            case 2 if isinstance(holder, list):
                holder.append(copy.deepcopy(holder[key]))
            case 2:
                holder[str(rng.choice(ODD_VALUES))] = holder.pop(key)
            case _:
                holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return tree


def edit_bytes(rng, original, reach=1200):
    """Change, remove or repeat a few bytes near either end, where the structure is."""
    data = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(-reach, reach) % len(data), rng.choice([1, 1, 2, 4, 8])
        choices = rng.randbytes(size), b"\xff" * size, bytes(size), b"", data[at : at + size] * 2
        data[at : at + size] = rng.choices(choices, [6, 2, 2, 1, 1])[0]
    return bytes(data)


def edit_json(rng, text):
    if rng.random() < 0.2:
        return edit_bytes(rng, text)
    return json.dumps(edit_tree(rng, json.loads(text))).encode()


def content(package):
    with inspect_package(package) as opened:
        return opened.manifest, opened.bundles, opened.states


@rounds(200, 5000)
def test_a_damaged_zip_is_refused_or_gives_the_same_content(count):
    originals, expected = (
        (FROZEN_PACKAGE.read_bytes(), rezip(FROZEN_PACKAGE)),
        content(FROZEN_PACKAGE),
    )
    tally = Counter()
    for number in range(count):
        rng = random.Random(number)
        with outcome(tally, number):
            assert content(edit_bytes(rng, rng.choice(originals), 800)) == expected
    assert len(tally) == 2


@rounds(50, 600)
def test_parts_damaged_before_their_digests_were_taken_are_inspected_or_refused(tmp_path, count):
    def edit(manifest, files):
        (library,) = manifest["libraries"]
        part = rng.choice([manifest["graph"], *library["parts"]])
        files[part["path"]] = data = edit_bytes(rng, files[part["path"]])
        part.update(size=len(data), sha256=hashlib.sha256(data).hexdigest())
        root, dep = library["parts"]
        lines = f"{root['sha256']}\0{dep['sha256']} {dep['name']}"
        library["digest"] = hashlib.sha256(lines.encode()).hexdigest()

    tally = Counter()
    for number in range(count):
        rng = random.Random(number)
        (tmp_path / "p").write_bytes(rezip(FROZEN_PACKAGE, edit))
        with outcome(tally, number):
            msgspec.json.encode(inspect(str(tmp_path / "p")))
    assert len(tally) == 2


@on_x86_64
@rounds(80, 800)
async def test_a_package_with_an_edited_manifest_is_refused_or_answers_rightly(count):
    tally = Counter()
    async with opstage.open_runtime() as runtime:
        for number in range(count):
            rng = random.Random(number)
            package = rezip(FROZEN_PACKAGE, lambda manifest, _, rng=rng: edit_tree(rng, manifest))
            with outcome(tally, number):
                model = await runtime.load(package, trust=True)
                outputs = await model.run({"x": np.zeros(1024, np.float32)})
                assert outputs["y"].tolist() == list(range(42, 42 + 1024))
                await model.unload()
        assert not any(library.leases for library in await runtime.libraries())
    assert len(tally) == 2


@rounds(300, 4000)
def test_an_edited_profile_is_refused_or_gives_a_header_that_compiles(tmp_path, count):
    original, path = (FROZEN_KERNEL / "profile.json").read_bytes(), tmp_path / "p"
    tally, headers = Counter(), set()
    for number in range(count):
        path.write_bytes(edit_json(random.Random(number), original))
        with outcome(tally, number):
            profile = read_profile(str(path))
            headers |= {kernel_header(sample) for sample in profile.signatures}
            path.write_bytes(saved := encode_document(profile))
            assert encode_document(read_profile(str(path))) == saved
    assert len(tally) == 2
    # Each in a namespace of its own, so that one run of the compiler checks them all.
    bodies = (re.sub(r"(?m)^#(pragma|include).*", "", header) for header in sorted(headers))
    text = "".join(
        f"namespace n{number} {{\n{body}}}\n#undef OPSTAGE_STATIC_DIM\n"
        for number, body in enumerate(bodies)
    )
    (source := tmp_path / "all.cpp").write_text(f"#include <opstage/op.h>\n{text}")
    flags = "-std=c++17", "-fsyntax-only", "-w", f"-I{opstage.get_include()}"
    subprocess.run([*language_of(source).compiler(), *flags, source], check=True)


@on_x86_64
@rounds(300, 4000)
def test_an_edited_kernel_is_rejected_or_claims_what_it_was_built_for(tmp_path, count):
    index = frozen_kernels(tmp_path) / "shift.kernel.json"
    original, ((expected,), _) = index.read_bytes(), scan(str(tmp_path))
    kinds = Counter()
    for number in range(count):
        index.write_bytes(edit_json(random.Random(number), original))
        found, rejected = scan(str(tmp_path))
        assert found == [expected] if found else rejected, f"in round {number}"
        kinds.update(each.kind for each in rejected)
        kinds["used"] += len(found)
        "".join(each.reason for each in rejected).encode()
    assert set(+kinds) == {"used", "corrupt", "unsupported"}
