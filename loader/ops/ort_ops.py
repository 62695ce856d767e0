"""Find the ops that `RegisterCustomOps` libraries have in common with a model's others.

Nothing lists what such a library registers, so this asks ONNX Runtime to load tiny graphs. Blocks.
"""

import itertools
from collections.abc import Mapping, Sequence

from onnx import TensorProto, helper

from opstage import _core
from opstage.errors import LoadError

_LAST_OPSET = 1000
"""The last version that ONNX Runtime gives a custom domain. It has every op of the earlier ones."""


def check_distinct(
    environment: _core.Environment,
    libraries: Sequence[tuple[str, _core.Library]],
    others: Mapping[tuple[str, str], str],
) -> None:
    """`libraries` each come with their origin, and `others` gives each other op's."""
    for (first, one), (second, other) in itertools.combinations(libraries, 2):
        if _outcome(environment, [one, other], "opstage", "None")[0] == "domain taken":
            raise LoadError(
                f"{first} and {second} both define ops in one domain, and ONNX Runtime takes each "
                "domain from one library; list one"
            )
    for (origin, library), (op, rival) in itertools.product(libraries, others.items()):
        if _outcome(environment, [library], *op) == _outcome(environment, [], *op):
            continue
        # It may also differ because the library refuses to register, which the real load reports.
        if _outcome(environment, [library], "opstage", "None")[0] == "unknown op":
            raise LoadError(
                f"op {'::'.join(op)} is defined twice, by {origin} and by {rival}; list one"
            )


def _outcome(
    environment: _core.Environment, libraries: Sequence[_core.Library], domain: str, name: str
) -> tuple[str, str]:
    """The fault and message, if any, of loading a graph that is one such node with no inputs."""
    node = helper.make_node(name, [], ["y"], domain=domain)
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    model = helper.make_model(
        helper.make_graph([node], name, [], [output]),
        ir_version=10,
        opset_imports=[helper.make_opsetid(*o) for o in ({domain: _LAST_OPSET} | {"": 21}).items()],
    )
    try:
        _core.Session(
            environment,
            model.SerializeToString(),
            threads=1,
            optimization=0,
            config={},
            providers=[],
            plan_memory=False,
            save_to=None,
            nodes=[],
            libraries=libraries,
        ).close()
    except _core.Error as error:
        return error.fault, str(error)
    return "", ""
