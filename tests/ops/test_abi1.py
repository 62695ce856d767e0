"""A C++ library that was compiled for op ABI 1 works as it did."""

import platform
from pathlib import Path

import pytest

import opstage
from opstage.loader.libraries.bundle import read_bundle

FROZEN = Path(__file__).with_name("abi1") / "frozen.bin"
GRAPH = opstage.op_model(
    "demo", "Frozen", "float32 -> float32, string", {"factor": 3.0}, inputs={"x": ["n"]}
)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the library is for x86-64")
async def test_its_members_are_called_and_it_finds_each_service(tmp_path):
    assert [note.abi for note in read_bundle(opstage.Library(FROZEN)).notes()] == [1]
    package = await opstage.pack(GRAPH, ops=[FROZEN], output=tmp_path / "p")
    async with opstage.open_runtime() as runtime:
        for source, options in (GRAPH, {"ops": [FROZEN]}), (package, {"trust": True}):
            model = await runtime.load(source, **options)
            assert model.outputs[0].shape == ("n",)
            for expected in [3, 6], [4, 7]:
                outputs = await model.run({"x": [1, 2]})
                assert (outputs["y0"].tolist(), outputs["y1"].tolist()) == (expected, ["hello"])
            with pytest.raises(opstage.RunError, match="it is empty"):
                await model.run({"x": []})
