"""All that it takes to start a worker, copied once, so that every restart is the same model."""

import os
import pickle
import sys
import weakref

from msgspec.structs import replace

from opstage.actors.device import Services
from opstage.actors.isolation.wire.logs import levels
from opstage.actors.isolation.wire.protocol import Orders
from opstage.actors.isolation.wire.segments import Blocks, close_all
from opstage.actors.spec import ModelSpec
from opstage.errors import LoadError
from opstage.loader.graph.copy import stored_copy
from opstage.loader.store.store import WeightLease


class Launch:
    """The orders have no name, so they go with the processes that have them open."""

    def __init__(self, spec: ModelSpec, services: Services, weights: WeightLease) -> None:
        """Blocks. The lease keeps the model for the workers, which share its files."""
        if not isinstance(services.context.settings.name, str):
            raise LoadError("isolate=True needs a device that has a name, such as 'cpu'")
        names = [_name_of(cls) for cls in spec.options.classes]
        # The host does the admitting and the warming up. The worker checks its own precision.
        warmup = list(map(dict, spec.options.warmup)) if spec.options.precision else ()
        options = spec.options.updated(
            "load", {"ops": (), "warmup": warmup, "trust": False, "max_queue": 1 << 62}
        )
        self.path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self.environment = dict(os.environ)
        self.descriptors: list[int] = []
        """The last holds the orders."""
        self.close = weakref.finalize(self, close_all, self.descriptors)
        try:
            orders = Orders(
                replace(spec, source=stored_copy(spec.source, weights), options=options),
                names,
                services.context.settings,
                services.supervisor.shutdown_timeout,
                levels(),
                str(weights.folder) if weights.kept else None,
            )
            blocks = Blocks()
            blocks.add(memoryview(pickle.dumps(orders)))
            self.descriptors.append(blocks.write())
        except OSError as error:
            self.close()
            raise LoadError(f"cannot keep a copy of model {spec.name!r}: {error}") from error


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
