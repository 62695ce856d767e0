"""Put one version of a model together from its graph and its ops. Runs on a thread.

A load first looks for the model's `Plan` in the cache, and otherwise works it out. Either way the
sessions are made from the plan alone, so the answers do not depend on what the cache had.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from onnx import ModelProto

from opstage import _core
from opstage.actors.device import DeviceContext
from opstage.actors.executor.op_state import why_stateful
from opstage.actors.executor.plan import Evidence, Plan, keep, known_evidence, plan_key
from opstage.actors.executor.precision import Tuner, announce
from opstage.actors.loader import Lease
from opstage.actors.spec import ModelSpec
from opstage.device.ort.session_types import session_signature
from opstage.device.ort.sessions import Optimised, SessionMaker, can_share_packs
from opstage.device.resources import Resources, free
from opstage.device.sequences.carrying import plan_carrying, whole_signature
from opstage.device.sequences.names import step_batching
from opstage.errors import LoadError
from opstage.loader.graph.caches import find_caches
from opstage.loader.graph.copy import Graph, open_graph, writing
from opstage.loader.graph.digests import Sighting
from opstage.loader.graph.masks import with_mask
from opstage.loader.graph.nodes import in_place_pairs
from opstage.loader.graph.program import PLACEHOLDER, Program, as_it_is, optimise
from opstage.loader.graph.shapes import read_signature
from opstage.loader.ops.registry import DOMAIN, BoundNode, Registry
from opstage.loader.proof.verdict import CustomOp, Verdict, check_batchable
from opstage.loader.store.store import MissingBlobError, WeightLease
from opstage.options import Batching
from opstage.values import Caches, Signature

OPTIMISE_FROM = 1 << 20
"""Below this many bytes of weights, each session optimises the graph and has a copy of them."""

_log = logging.getLogger("opstage")


class Assembly(msgspec.Struct, frozen=True):
    plan: Plan
    nodes: list[BoundNode]
    evidence: Evidence


class Assembler:
    """Each object does one of `load`, `recall` and `wake`. None reads the model's files again."""

    def __init__(
        self, spec: ModelSpec, leases: Sequence[Lease], weights: WeightLease, context: DeviceContext
    ) -> None:
        self._spec, self._weights, self._context = spec, weights, context
        self._label = spec.source.label
        # A lease's own bundle has the name by which the runtime first met those bytes.
        libraries = zip(spec.bundles, (lease.handle for lease in leases), strict=True)
        self._registry = Registry(libraries, spec.options.classes)

    def load(self, resources: Resources, *, to_sleep: bool = False) -> Assembly:
        """Fill in the resources. With `to_sleep`, the lease keeps all that `wake` will need."""
        with self._registry.explaining(self._label), writing(self._label):
            self._registry.check(self._context.environment)
            resources.open()
            plan = self._load(resources, to_sleep)
            announce(self._spec.name, plan.precision)
            if plan.weight_bytes >= OPTIMISE_FROM:
                _core.trim_heap()
            if not to_sleep:
                # A session that is made later opens these.
                program = plan.program
                opened = {program.graph, *program.files} if program.optimised else ()
                self._weights.keep_only(opened if program.files else ())
                plan = msgspec.structs.replace(plan, program=Program(), nodes=[])
            return self._start(plan, resources)

    def recall(self) -> Plan | None:
        """The plan from the cache, ready for `wake`. No session is made, and no op set up."""
        with writing(self._label):
            seen = Sighting(self._spec.source, self._weights.cache)
            if (digest := seen.digest) is None:
                if self._weights.cache.root is None:
                    return None
                with open_graph(self._spec.source, self._weights, seen.before_reading) as graph:
                    seen.remember(digest := graph.digest())
            if plan := self._weights.cache.read(self._key(digest), Plan):
                with suppress(MissingBlobError):
                    self._size_up(plan.program)
                    announce(self._spec.name, plan.precision)
                    return keep(plan, self._weights)
            return None

    def wake(self, plan: Plan, resources: Resources) -> Assembly:
        """Fill in the resources from the store. `WeightLease.unmap` follows their shutdown."""
        with self._registry.explaining(self._label), writing(self._label):
            resources.open()
            if not self._follow(plan, resources):
                raise LoadError(
                    f"the ops of model {self._label!r} give other shapes than they did when it was "
                    "loaded; load it again"
                )
            return self._start(plan, resources)

    def _load(self, resources: Resources, to_sleep: bool) -> Plan:
        source, weights = self._spec.source, self._weights
        seen = Sighting(source, weights.cache)
        if seen.digest and (plan := self._from_cache(self._key(seen.digest), resources, to_sleep)):
            return plan
        with open_graph(source, weights, seen.before_reading) as graph:
            key = ""
            slow = self._spec.options.batching or self._spec.options.precision or not graph.small
            if weights.cache.root and (to_sleep or slow):
                key = self._key(digest := graph.digest())
                if digest != seen.digest:
                    seen.remember(digest)
                    if plan := self._from_cache(key, resources, to_sleep):
                        return plan
            plan = self._work_out(graph, resources, key, True)
        if plan is None:
            with open_graph(source, weights) as graph:
                plan = self._work_out(graph, resources, key and self._key(graph.digest()), False)
        assert plan
        if plan.key:
            weights.cache.write(
                plan.key, plan, {name: weights.folder / name for name in plan.blobs}
            )
        return keep(plan, weights) if to_sleep else plan

    def _key(self, digest: str) -> str:
        return plan_key(digest, self._spec, self._registry, self._context)

    def _from_cache(self, key: str, resources: Resources, to_sleep: bool) -> Plan | None:
        if not (plan := self._weights.cache.read(key, Plan)):
            return None
        kept = self._weights.kept
        try:
            if self._follow(plan, resources):
                return keep(plan, self._weights) if to_sleep else plan
        except (MissingBlobError, _core.Error) as error:
            _log.debug("the cache is of no use to model %r: %s", self._label, error)
        self._undo(resources)
        self._weights.keep_only(kept)
        return None

    def _follow(self, plan: Plan, resources: Resources) -> bool:
        """Set up the ops and make the sessions. False if the ops have changed their minds."""
        self._fetch(plan.program)
        states, abandoned = self._spec.states, resources.ending.is_set
        self._registry.restore(
            self._label, self._weights, plan.nodes, states, resources.nodes, abandoned
        )
        self._make_sessions(plan.program, resources)
        return resources.sessions[0].inferred() == plan.inferred

    def _work_out(
        self, graph: Graph, resources: Resources, key: str, may_optimise: bool
    ) -> Plan | None:
        """None if ONNX Runtime saved an optimised graph that it then cannot load."""
        spec, registry, proto = self._spec, self._registry, graph.proto
        nodes = registry.bind(
            graph, spec.states, resources.nodes, resources.ending.is_set, spec.options.static_shapes
        )
        state, batching = spec.options.state, spec.options.batching
        if proto and batching and state and state.capacity and not (state.mask or state.positions):
            graph.proto = with_mask(proto) or proto  # All else is worked out from the original.
        maker, program, tuner = self._maker(resources), None, None
        large = not graph.small and graph.weight_bytes >= OPTIMISE_FROM
        needed = {name for node in nodes for name in node.blobs}
        if spec.options.precision:
            tuner = Tuner(spec.options, self._weights, maker, bool(proto), resources.ending.is_set)
        if may_optimise and tuner and tuner.wanted:
            graph.small = False
            program = optimise(graph, maker.save_optimised, needed, tuner.edit)
        elif may_optimise and proto and large and maker.can_save:
            program = optimise(graph, maker.save_optimised, needed)
        program = program or as_it_is(graph)
        try:
            self._fetch(program, checked=True)
            self._make_sessions(program, resources)
        except _core.Error as error:
            if not program.optimised:
                raise
            _log.debug("the optimised graph of model %r does not load: %s", self._label, error)
            self._undo(resources)
            self._weights.keep_only(())
            return None
        session = resources.sessions[0]
        signature = session_signature(session, read_signature(proto) if proto else None)
        carrying = None
        if state:
            batching = batching and step_batching(state, batching, signature)
            caches = find_caches(proto) if proto else Caches()
            on_host = not (resources.gpu or spec.options.session.providers)
            masked = graph.proto is not proto
            carrying = plan_carrying(state, batching, signature, caches, on_host, masked)
        verdict = _verdict(proto, signature, batching, registry) if batching else None
        if verdict and tuner:
            verdict = tuner.doubt(verdict, signature.outputs[0].name)
        tuned = tuner and tuner.status.share
        in_place = in_place_pairs(proto) if proto else set()
        return Plan(
            program,
            nodes,
            signature,
            sum(weight.size for weight in program.weights) if tuned else graph.weight_bytes,
            in_place,
            verdict,
            session.inferred(),
            why_stateful(proto, registry, spec.options.batching),
            key,
            carrying,
            tuner.status if tuner else None,
        )

    def _fetch(self, program: Program, checked: bool = False) -> None:
        """Have all its blobs at hand and sound, before any op is set up for them."""
        for name in (program.graph, *program.files) if program.files else ():
            self._weights.keep(name, check=not checked)
        for weight in program.weights:
            self._weights.map(weight.blob, check=not checked)
        if program.graph and not program.files:
            self._weights.map(program.graph)

    def _make_sessions(self, program: Program, resources: Resources) -> None:
        weights, maker = self._weights, self._maker(resources)
        self._size_up(program)
        optimised = None
        if program.optimised:
            family = weights.join(self._context.environment) if weights.packed_sizes else None
            lent = [
                (
                    w.name,
                    w.type,
                    w.shape,
                    weights.map(w.blob),
                    bool(w.packing),
                    bool(family and w.packing and w.packing not in family.sizes),
                )
                for w in program.weights
            ]
            optimised = Optimised(lent, family.packs if family else None, PLACEHOLDER.parent)
        if program.files:
            maker.make(weights.folder / program.graph, resources.sessions, optimised)
        else:
            model = weights.map(program.graph) if program.graph else program.small
            maker.make(model, resources.sessions, optimised)

    def _size_up(self, program: Program) -> None:
        """Tell the lease what the sessions will have in memory, and which of that can be shared."""
        shares = can_share_packs(self._context.environment, program.packers)
        packed = {w.packing: w.size for w in program.weights if w.packing}
        lent = {w.blob for w in program.weights}
        self._weights.plain_sizes = {w.blob: w.size for w in program.weights if not w.packing}
        self._weights.packed_sizes = packed if shares else {}
        self._weights.own_size = (
            program.size
            + sum(size for name, size in program.files.items() if name not in lent)
            + (0 if shares else sum(packed.values()))
        )

    def _maker(self, resources: Resources) -> SessionMaker:
        options = self._spec.options
        return SessionMaker(
            self._context.environment,
            self._context.settings.threads,
            options.session,
            options.static_shapes is not None,
            resources.nodes,
            [handle for _, handle in self._registry.ort_libraries],
            resources.gpu,
        )

    def _undo(self, resources: Resources) -> None:
        free(resources.sessions, resources.nodes)
        self._registry.nodes.clear()
        self._weights.unmap()

    def _start(self, plan: Plan, resources: Resources) -> Assembly:
        resources.weight_bytes = plan.weight_bytes
        resources.start(whole_signature(plan.signature, plan.carrying), self._maker(resources))
        evidence = known_evidence(plan, self._context, self._weights)
        return Assembly(plan, self._registry.nodes, evidence)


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
