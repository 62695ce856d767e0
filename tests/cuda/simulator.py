"""Build the simulated driver, and mocks of the NVIDIA libraries that the CUDA provider links.

`python -m tests.cuda.simulator FOLDER` needs `onnxruntime-gpu`. The folder is for LD_LIBRARY_PATH.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from opstage.device.ort.sessions import engine_library

HERE = Path(__file__).parent
DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.9"
NOTHING_TO_DO = re.compile(
    r"__cuda(Register|Unregister)|(cublas|cublasLt|cudnn)(Create|Destroy|SetStream)(_v2)?$"
)


def build_library(path, *arguments, functions=()):
    """Each of the functions that the sources lack succeeds if it can do nothing, or is a fault."""
    stubs = 'extern "C" {\nint simulated_fault(const char*);\n'
    for name in functions:
        result = "0" if NOTHING_TO_DO.match(name) else f'simulated_fault("{name}")'
        stubs += f"[[gnu::weak]] int {name}() {{ return {result}; }}\n"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-pthread"]
    command += [f"-Wl,-soname,{path.name}", "-o", path, *arguments, "-xc++", "-"]
    subprocess.run(command, input=stubs + "}", text=True, check=True)


def build_driver(folder, functions=()):
    build_library(folder / DRIVER, HERE / "driver.cpp", functions=functions)


def imports_of_the_provider():
    """By library. NVIDIA gives each symbol but the driver's its library's name as its version."""
    provider = engine_library().with_name("libonnxruntime_providers_cuda.so")
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    imports = defaultdict(list)
    for name, library in re.findall(r" (_*cu\w+)(?:@(\S+))?$", listing, re.M):
        imports[library or DRIVER].append(name)
    needed = subprocess.check_output(["readelf", "--dynamic", provider], text=True)
    return {library: imports[library] for library in re.findall(r"\[(libcu.*)\]", needed)}


def build_all(folder):
    folder.mkdir(exist_ok=True)
    imports = imports_of_the_provider()
    build_driver(folder, imports.pop(DRIVER, ()))
    imports[CUDNN] = ["cudnnCreate", "cudnnDestroy", "cudnnSetStream"]  # Opened when first used.
    for library, functions in imports.items():
        sources = [HERE / "runtime.cpp"] if library.startswith("libcudart") else []
        linking = ["-Wl,--default-symver", folder / DRIVER]
        build_library(folder / library, *sources, *linking, functions=functions)


if __name__ == "__main__":
    build_all(Path(sys.argv[1]))
