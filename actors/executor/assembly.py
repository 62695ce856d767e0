"""Put one version of a model together from its graph and its ops. Runs on a thread."""

from collections.abc import Sequence

import msgspec
from onnx import ModelProto

from opstage import _core
from opstage.actors.device import DeviceContext
from opstage.actors.loader import Lease
from opstage.actors.spec import ModelSpec
from opstage.device.ort.session_types import session_signature
from opstage.device.ort.sessions import SHARE_WEIGHTS_FROM, SessionMaker
from opstage.device.resources import Resources
from opstage.errors import LoadError
from opstage.loader.graph.nodes import in_place_pairs
from opstage.loader.graph.shapes import read_signature
from opstage.loader.ops.registry import DOMAIN, BoundNode, Registry
from opstage.loader.proof.verdict import CustomOp, Verdict, check_batchable
from opstage.options import Batching
from opstage.values import Signature


class Assembly(msgspec.Struct, frozen=True):
    signature: Signature
    nodes: list[BoundNode]
    in_place: set[tuple[str, str]]
    """Each output that the graph may write over an input, with that input."""
    verdict: Verdict | None
    """On its batching, if it has any."""


def assemble(
    spec: ModelSpec, leases: Sequence[Lease], device: DeviceContext, resources: Resources
) -> Assembly:
    """Fill in the resources. After this, the model's files are never read again."""
    # A lease's own bundle has the name by which the runtime first met those bytes.
    libraries = zip(spec.bundles, (lease.handle for lease in leases), strict=True)
    registry = Registry(libraries, spec.options.classes)
    try:
        resources.open()
    except _core.Error as error:
        raise LoadError(f"cannot load model {spec.source.label!r}: {error}") from None
    abandoned, shapes = resources.ending.is_set, spec.options.static_shapes
    with registry.open_graph(
        device.environment, spec.source, resources.nodes, abandoned, spec.states, shapes
    ) as graph:
        proto = graph.proto
        resources.weight_bytes = graph.weight_bytes
        maker = SessionMaker(
            device.environment,
            device.settings.threads,
            spec.options.session,
            shapes is not None,
            resources.nodes,
            [handle for _, handle in registry.ort_libraries],
            resources.gpu,
        )
        share = proto is not None and graph.weight_bytes >= SHARE_WEIGHTS_FROM
        maker.make(graph.serialize(), (lambda: graph.folder) if share else None, resources.sessions)
        signature = session_signature(
            resources.sessions[0], read_signature(proto) if proto else None
        )
        resources.start(signature, maker)
        batching = spec.options.batching
        verdict = _verdict(proto, signature, batching, registry) if batching else None
        if share:
            _core.trim_heap()
        in_place = in_place_pairs(proto) if proto else set()
        return Assembly(signature, registry.nodes, in_place, verdict)


def _verdict(
    proto: ModelProto | None, signature: Signature, options: Batching, registry: Registry
) -> Verdict:
    custom = {
        (DOMAIN, node.op_type): CustomOp(str(node.offer), node.offer.row_wise)
        for node in registry.nodes
    }
    verdict = check_batchable(proto, signature, options, custom)
    if proto is None and registry.ort_libraries and not options.row_wise:
        cause = (
            f"the ops of {registry.ort_libraries[0][0]} may keep state; if they are row-wise, "
            "name them in Batching(row_wise=[...])"
        )
        return Verdict("single", signature.outputs[0].name, cause)
    return verdict
