"""Code that is compiled for one instruction set stays out of the rest of the core."""

import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"


@pytest.mark.unsanitized
def test_the_kernels_define_nothing_that_the_linker_could_share(tmp_path):
    """Without optimisation, every inline function that they use would be a weak symbol."""
    defines = "-DOPSTAGE_SET=portable", '-DOPSTAGE_SET_HEADER="tuned/sets/portable.hpp"'
    source, built = NATIVE / "tuned/kernels.cpp", tmp_path / "kernels.o"
    subprocess.run(
        ["c++", "-std=c++20", *defines, "-I", NATIVE, "-c", source, "-o", built], check=True
    )
    listing = subprocess.check_output(["nm", "-gC", "--defined-only", built], text=True)
    symbols = [line.split(maxsplit=2)[2] for line in listing.splitlines()]
    assert [name for name in symbols if "DW.ref" not in name] == ["opstage::tuned::portable"]
