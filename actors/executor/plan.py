"""All that a load works out about a model, and the key that the cache keeps it under."""

import pickle
from collections.abc import Mapping
from typing import Literal

import msgspec

from opstage import _core
from opstage.actors.device import DeviceContext
from opstage.actors.spec import ModelSpec
from opstage.device.ort.sessions import engine_library
from opstage.device.precision.choice import instruction_set, is_forced
from opstage.device.sequences.carrying import Carrying
from opstage.device.stats import PrecisionStatus
from opstage.loader.graph.program import Program
from opstage.loader.ops.registry import Registry, SavedNode
from opstage.loader.packages.package import NodeState
from opstage.loader.proof.verdict import Verdict
from opstage.loader.store.blobs import name_of
from opstage.loader.store.keys import engine_identity, key_of
from opstage.loader.store.store import WeightLease
from opstage.values import Signature

_NOT_IN_KEY = frozenset(
    "ops warmup priority max_queue max_concurrency memory_limit isolate lazy trust timeout".split()
)
"""The options that no plan depends on, or that the key has in another form."""


Evidence = Literal["joining", "padding", "chunks"] | None
"""What a round of a trial has found safe. Padding includes joining. Chunks are of prompts."""


class Plan(msgspec.Struct, frozen=True):
    """With the store, it is enough to make the model's sessions. It names no file of the user's."""

    program: Program
    nodes: list[SavedNode]
    signature: Signature
    weight_bytes: int
    in_place: set[tuple[str, str]]
    """Each output that the graph may write over an input, with that input."""
    verdict: Verdict | None
    """On its batching, if it has any."""
    inferred: set[str]
    """What its ops said of their shapes. The optimiser relied on it, so it must hold."""
    stateful: str
    """Why its answers may depend on earlier requests, which sleep would forget. Empty if not."""
    key: str = ""
    """Empty if it is not worth caching."""
    carrying: Carrying | None = None
    """For its state, if it has any."""
    precision: PrecisionStatus | None = None

    @property
    def blobs(self) -> set[str]:
        return self.program.blobs.union(*(node.blobs for node in self.nodes))


def plan_key(digest: str, spec: ModelSpec, registry: Registry, context: DeviceContext) -> str:
    """Empty if a library is loaded in place, since then its bytes are not all known."""
    if any(bundle.in_place for bundle in spec.bundles):
        return ""
    options, tuning = spec.options, None
    if options.precision:  # The warm-up's inputs decide which products keep more bits.
        try:
            inputs = name_of([pickle.dumps(list(map(dict, options.warmup)))])
        except (pickle.PickleError, TypeError, AttributeError):
            return ""
        tuning = _core.PACKING_VERSION, instruction_set(), is_forced(), inputs
    return key_of(
        "model",
        digest,
        engine_identity(context.environment, engine_library()),
        context.backend.ordinal is not None,
        {name: repr(getattr(options, name)) for name in {*options.__struct_fields__} - _NOT_IN_KEY},
        [bundle.digest for bundle in spec.bundles],
        [
            ascii((str(o), o.signature.text, o.row_wise, o.reads_constants))
            for o in registry.offers.values()
        ],
        _digests(spec.states),
        tuning,
    )


def keep(plan: Plan, weights: WeightLease) -> Plan:
    """Have the lease keep all that the plan needs, and no more. The result is small."""
    for name in plan.blobs:
        weights.keep(name, check=False)
    if small := plan.program.small:
        program = msgspec.structs.replace(
            plan.program, graph=weights.add([small].__iter__), small=b""
        )
        plan = msgspec.structs.replace(plan, program=program)
    weights.keep_only(plan.blobs)
    return plan


def known_evidence(plan: Plan, context: DeviceContext, weights: WeightLease) -> Evidence:
    """What made-up inputs showed, when it was loaded before."""
    found = (plan.verdict or plan.carrying) and weights.cache.read(_trial_key(plan, context), str)
    if found == "chunks":
        return "chunks"
    return "joining" if found == "joining" else "padding" if found == "padding" else None


def note_evidence(
    plan: Plan, context: DeviceContext, weights: WeightLease, found: Evidence
) -> None:
    weights.cache.write(_trial_key(plan, context), found)


def _trial_key(plan: Plan, context: DeviceContext) -> str:
    """What a GPU does depends on more than is in the plan's key, so it is tried each time."""
    on_cpu = context.backend.ordinal is None
    return key_of("trial", plan.key, context.settings.threads) if plan.key and on_cpu else ""


def _digests(states: Mapping[str, NodeState]) -> dict[str, tuple[str, ...]]:
    return {path: (s.domain, s.name, name_of([s.data])) for path, s in states.items()}
