"""A program's Python sources as they were at a load, so that every worker runs the same ops."""

import inspect
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

Modules = Mapping[str, tuple[str, bytes]]
"""The path and the source of each, by its name."""


def read_modules(ops: Sequence[type]) -> Modules:
    """Those that have been imported from the ops' own packages, or that are not installed."""
    if not ops:
        return {}
    packages = {op.__module__.partition(".")[0] for op in ops}
    standard, found = sysconfig.get_path("stdlib") + "/", {}
    for name, module in sys.modules.copy().items():
        spec = inspect.getattr_static(module, "__spec__", None)  # This wakes no lazy module.
        loader = getattr(spec, "loader", None)
        if type(loader) is not SourceFileLoader or loader.name != name:
            continue
        path, package = loader.path, name.partition(".")[0]
        installed = path.startswith(standard) or "-packages/" in path or package == "opstage"
        if package in packages or not installed:
            with suppress(OSError):
                found[name] = path, Path(path).read_bytes()
    return found


class KeptModules:
    """In `sys.meta_path`, it has these modules imported from their kept sources."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, source = self._modules[name]

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                return compile(source, file, "exec", dont_inherit=True)

        return spec_from_file_location(name, file, loader=Loader(name, file))
