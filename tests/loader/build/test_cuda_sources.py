"""CUDA sources build with nvcc, and their CPU code runs where there is no GPU."""

import shutil

import pytest

import opstage
from opstage.loader.libraries.elf import Elf
from tests.ops.compiled import HERE
from tests.support import one_op

SOURCE = """#include <opstage/op.hpp>
__global__ void twice(opstage::Tensor<const float> x, opstage::Tensor<float> y) {
  for (size_t i = threadIdx.x; i < x.size(); i += blockDim.x) y[i] = 2 * x[i];
}
struct Twice {
  void execute(opstage::Context& ctx) { ctx.output<float>(0, {1})[0] = 2 * ctx.input<float>(0)[0]; }
  void execute_cuda(opstage::Context& ctx) {
    auto x = ctx.input<float>(0);
    auto stream = static_cast<cudaStream_t>(ctx.stream().handle());
    twice<<<1, 256, 0, stream>>>(x, ctx.output<float>(0, x.shape()));
  }
};
OPSTAGE_OP(Twice, "demo", "Twice", "float32 -> float32");
"""
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@needs_nvcc
@pytest.mark.trio_only
async def test_a_cuda_source_links_with_a_c_one_and_each_gets_its_own_flags(tmp_path):
    (source := tmp_path / "twice over.cu").write_text(SOURCE)
    flags = ["-arch", "sm_90", "-lineinfo", "-Wall", "-Wl,--no-undefined,-rpath,$ORIGIN/a b"]
    library = opstage.build_ops([source, HERE / "ops.c"], flags)
    assert Elf(library.read_bytes(), "twice").search_path == ["$ORIGIN/a b"]
    async with opstage.open_runtime() as runtime:
        for graph, expected in (one_op("Twice"), 6), (one_op("Shift", step=1.0), 4):
            model = await runtime.load(graph, ops=[library])
            assert (await model.run({"x": [3]}))["y"].tolist() == [expected]


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [([], [True, True]), (["-gencode", "arch=compute_90,code=sm_90"], [False, True])],
)
def test_kernels_are_built_for_every_gpu_unless_the_flags_choose(tmp_path, flags, wanted):
    (source := tmp_path / "empty.cu").write_text("__global__ void nothing() {}")
    library = opstage.build_ops(source, ["--no-compress", *flags]).read_bytes()
    assert [f"-arch sm_{number} ".encode() in library for number in (80, 90)] == wanted


@needs_nvcc
def test_a_name_that_nvcc_would_hand_to_a_shell_is_refused(tmp_path):
    (source := tmp_path / "$HOME.cu").write_text(SOURCE)
    with pytest.raises(opstage.LoadError, match=r"shell expand.*\$HOME\.cu"):
        opstage.build_ops(source)


def test_a_missing_nvcc_is_named(tmp_path, monkeypatch):
    (tmp_path / "twice.cu").write_text(SOURCE)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    with pytest.raises(opstage.LoadError, match=r"no CUDA compiler.*nvcc.*\$CUDACXX"):
        opstage.build_ops(tmp_path / "twice.cu")
