"""Put one version of a model together from its graph and its ops. Runs on a thread."""

from collections.abc import Sequence

import msgspec
from onnx import ModelProto

from opstage import _core
from opstage.actors.device import Device
from opstage.actors.executor.messages import ModelSpec
from opstage.actors.loader import Lease
from opstage.device.ort.session_types import session_signature
from opstage.device.ort.sessions import SHARE_WEIGHTS_FROM, SessionMaker
from opstage.device.resources import Resources
from opstage.errors import LoadError
from opstage.loader.graph.copy import fix_shapes, open_graph, read_signature
from opstage.loader.graph.nodes import in_place_pairs
from opstage.loader.ops.ort_ops import check_distinct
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
    spec: ModelSpec, leases: Sequence[Lease], device: Device, engine: Resources
) -> Assembly:
    """Fill in the engine. After this, the model's files are never read again."""
    # A lease's own bundle has the name by which the runtime first met those bytes.
    libraries = zip(spec.bundles, (lease.handle for lease in leases), strict=True)
    registry = Registry(libraries, spec.python_ops)
    origins = {op: offer.origin for op, offer in registry.offers.items()}
    check_distinct(device.environment, registry.ort_libraries, origins)
    with open_graph(spec.source) as graph:
        proto = graph.proto
        if proto is None and (registry.offers or spec.static_shapes is not None):
            raise LoadError(
                f"model {graph.label!r} is in the .ort format, which cannot be edited for opstage "
                "ops or static_shapes; load the .onnx that it was made from"
            )
        if proto and spec.static_shapes is not None:
            fix_shapes(proto, spec.static_shapes)
        try:
            engine.open()
        except _core.Error as error:
            raise LoadError(f"cannot load model {graph.label!r}: {error}") from None
        registry.bind(graph, spec.states, engine.nodes, engine.ending.is_set)
        engine.weight_bytes = graph.weight_bytes
        maker = SessionMaker(
            device.environment,
            device.threads,
            spec.session,
            spec.static_shapes is not None,
            engine.nodes,
            [handle for _, handle in registry.ort_libraries],
            engine.gpu,
        )
        share = proto is not None and graph.weight_bytes >= SHARE_WEIGHTS_FROM
        try:
            maker.make(
                graph.serialize(), (lambda: graph.folder) if share else None, engine.sessions
            )
            declared = read_signature(proto) if proto else None
            signature = session_signature(engine.sessions[0], declared)
            engine.start(signature, maker)
        except _core.Error as error:
            reason = registry.explain(str(error))
            raise LoadError(f"cannot load model {graph.label!r}: {reason}") from error.__cause__
        verdict = _verdict(proto, signature, spec.batching, registry) if spec.batching else None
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
