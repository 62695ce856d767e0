"""All that it takes to start a worker, copied once, so that every restart is the same model."""

import os
import pickle
import sys
import weakref
from pathlib import Path

from msgspec.structs import replace

from opstage.actors.device import Services
from opstage.actors.isolation.wire.logs import levels
from opstage.actors.isolation.wire.protocol import Orders
from opstage.actors.isolation.wire.segments import Blocks, close_all
from opstage.actors.spec import ModelSpec
from opstage.errors import LoadError
from opstage.loader.graph.copy import ModelSource, external_files, open_graph


class Launch:
    """Its files have no names, so they go with the processes that have them open."""

    def __init__(self, spec: ModelSpec, services: Services) -> None:
        """Blocks."""
        if not isinstance(services.context.settings.name, str):
            raise LoadError("isolate=True needs a device that has a name, such as 'cpu'")
        names = [_name_of(cls) for cls in spec.options.classes]
        # The host does the admitting and the warming up.
        options = spec.options.updated(
            "load", {"ops": (), "warmup": (), "trust": False, "max_queue": 1 << 62}
        )
        self.path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self.environment = dict(os.environ)
        self.descriptors: list[int] = []
        """The last holds the orders."""
        self.close = weakref.finalize(self, close_all, self.descriptors)
        try:
            orders = Orders(
                replace(spec, source=self._copy(spec.source), options=options),
                names,
                services.context.settings,
                services.supervisor.shutdown_timeout,
                levels(),
            )
            blocks = Blocks()
            blocks.add(memoryview(pickle.dumps(orders)))
            self.descriptors.append(blocks.write())
        except OSError as error:
            self.close()
            raise LoadError(f"cannot keep a copy of model {spec.name!r}: {error}") from error

    def _copy(self, source: ModelSource) -> ModelSource:
        with open_graph(source) as graph:
            copy = graph.serialize()
            if isinstance(copy, bytes):
                return ModelSource(source.label, copy, {})
            files = external_files(ModelSource(source.label, str(copy)))
            data = {location: self._keep(path) for location, path in files.items()}
            return ModelSource(source.label, self._keep(copy), data)

    def _keep(self, path: str | Path) -> str:
        self.descriptors.append(os.open(path, os.O_RDONLY))
        return f"/proc/self/fd/{self.descriptors[-1]}"


def _name_of(cls: type) -> tuple[str, str]:
    module, name = cls.__module__, cls.__qualname__
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if module == "__main__":
        fault = "is in the main script, which a worker must not run again"
    elif found is not cls:
        fault = f"cannot be found as {module}.{name}"
    else:
        return module, name
    raise LoadError(
        f"with isolate=True a Python op must be importable by name, and class {cls.__name__} "
        f"{fault}; define it at the top level of a module that you import"
    )
