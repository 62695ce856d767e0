"""Put a model's products in a lower precision, as far as its answers allow. Runs on a thread."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto

from opstage import _core
from opstage.actors.options import LoadOptions
from opstage.device.ort.sessions import Optimised, SessionMaker
from opstage.device.precision.choice import (
    LADDERS,
    budget_for,
    choose_formats,
    instruction_set,
    is_forced,
    smoothing,
)
from opstage.device.precision.error import Answers, relative_errors, sample
from opstage.device.precision.examples import Case, Examples
from opstage.device.sequences.names import carried_pairs
from opstage.device.stats import PrecisionStatus
from opstage.errors import ClosedError
from opstage.loader.graph.program import PLACEHOLDER, lend
from opstage.loader.graph.shapes import read_signature
from opstage.loader.graph.traverse import walk
from opstage.loader.precision import survey
from opstage.loader.precision.net import TUNED
from opstage.loader.precision.rewrite import Formats, Rewrite
from opstage.loader.proof.verdict import Verdict
from opstage.loader.store.store import WeightLease

LEAST_SHARE = 0.1
"""Replacing less of the arithmetic would change the answers for no gain that could be felt."""
_ROWS_ALONE = 16

_log = logging.getLogger("opstage")


class _Declined(Exception):
    """Why the model stays as it was exported."""


class Tuner:
    """For one load. If `wanted`, `edit` is given the optimised graph."""

    def __init__(
        self,
        options: LoadOptions,
        weights: WeightLease,
        maker: SessionMaker,
        readable: bool,
        abandoned: Callable[[], bool],
    ) -> None:
        assert options.precision
        self._options, self._precision = options, options.precision
        self._weights, self._maker, self._abandoned = weights, maker, abandoned
        self._set, self._unsteady = instruction_set(), ""
        self._decodes = bool(options.state and options.state.capacity)
        self.wanted = False
        if not maker.can_save:
            note = "the tuned kernels are for the CPU, and it has another execution provider"
        elif not readable:
            note = "the .ort format cannot be edited; use the .onnx that it was made from"
        elif self._set == "portable" and not is_forced():
            note = f"the {self._set} kernels would be slower on this CPU in {self._precision}"
        else:
            self.wanted, note = True, "ONNX Runtime cannot save its optimised graph"
        self.status = PrecisionStatus(self._precision, note=note)

    def edit(self, model: ModelProto) -> ModelProto:
        try:
            if any(node.domain == TUNED for _, node in walk(model.graph.node)):
                raise _Declined(f"it has {TUNED} ops already; use the model that it was made from")
            return self._tune(Rewrite(model, self._weights, self._set))
        except _Declined as declined:
            self.status = PrecisionStatus(self._precision, note=str(declined))
            return model
        finally:
            self._weights.unmap()

    def doubt(self, verdict: Verdict, output: str) -> Verdict:
        """The proof lets rounding differ in a batch, and here that could move an answer further."""
        if verdict.kind != "proved" or not (self.status.share and self._unsteady):
            return verdict
        cause = f"{self._precision} may enlarge a change in the last bit of {self._unsteady}"
        return replace(verdict, kind="trial", output=output, cause=cause)

    def _tune(self, rewrite: Rewrite) -> ModelProto:
        if not rewrite.products:
            raise _Declined("it has no MatMul or Gemm with a matrix of float32 weights")
        ladder = LADDERS[self._precision]
        worth_it = partial(_worth_it, self._precision)
        worth_it(rewrite.shares(dict.fromkeys(rewrite.products, ladder[0])), "can be replaced")
        outputs, beyond, obstacle, taps = survey.reach(rewrite.net)
        taps = taps if self._precision == "int8" else {}
        cases, seen, source = self._reference(rewrite, outputs, [*taps.values()])
        for key, name in taps.items():
            rewrite.smoothing[key] = smoothing([each[name] for each in seen if name in each])
        right = [{name: each[name] for name in outputs if name in each} for each in seen]
        alone = sorted(beyond if cases else rewrite.products)
        # Outliers ruin 8-bit activations. A decoder loses nothing by wider ones, and where no run
        # shows the activations, there may be some.
        wide = tuple(form for form in ladder if form != "int8")
        ladders = {
            key: _holding(rewrite, key, wide if self._decodes or key in alone else ladder)
            for key in rewrite.products
        }
        normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        rows = [{f"x{key}": normal((_ROWS_ALONE, rewrite.products[key].depth)) for key in alone}]

        def run_alone(formats: Formats) -> Answers:
            return self._run(rewrite.alone(alone, formats), rows) if alone else []

        def measure(formats: Formats) -> float:
            got = self._run(survey.cut(rewrite.model(formats), outputs), cases) if cases else []
            errors = relative_errors([*right, *exact], [*got, *run_alone(formats)])
            return max(errors.values(), default=0.0)

        exact = run_alone(dict.fromkeys(alone, "float32"))
        budget = budget_for(self._precision, cases if source == "generated" else ())
        try:
            formats, error = choose_formats(ladders, measure, budget)
        except _core.Error as failure:
            raise _Declined(f"it does not run on the tuned kernels: {failure}") from None
        if not error <= budget:
            raise _Declined(f"even the order of its sums moves an output by {error:.2g}")
        kernels = rewrite.shares(formats)
        share = worth_it(kernels, f"stays within an error of {budget}")
        note = ""
        if alone:
            why = "no inputs could be made up; give warmup= some"
            if obstacle and (cases or not outputs):
                why = f"they follow op {obstacle}"
            elif cases or self._options.warmup:
                why = "the check may not take their branch, or no output shows their error"
            note = f"{len(alone)} of {len(formats)} products were checked only one by one: {why}"
        self._unsteady = survey.unsteady_op(rewrite.net)
        self.status = PrecisionStatus(
            self._precision, share, kernels, self._set, error, source, note
        )
        return rewrite.model(formats)

    def _reference(
        self, rewrite: Rewrite, outputs: list[str], taps: list[str]
    ) -> tuple[list[Case], Answers, str]:
        """Inputs that the model takes, these values in float32, and where the inputs came from."""
        signature, state = read_signature(rewrite.original), self._options.state
        carried = [info.name for info, _ in carried_pairs(state, signature)] if state else []
        examples = Examples(
            signature, survey.table_sizes(rewrite.net), survey.widths(rewrite.net), carried
        )
        sets = [("warmup", examples.given(self._options.warmup))]
        if not (self._options.warmup or survey.may_not_end(rewrite.net)):
            sets = [("generated", cases) for cases in examples.made_up()]
        for source, cases in sets if outputs else ():
            try:
                seen = self._run(survey.cut(rewrite.original, outputs + taps), cases)
            except _core.Error as error:
                _log.debug("a model does not take its %s inputs: %s", source, error)
            else:
                if any(name in each for each in seen for name in outputs):
                    return cases, seen, source
        return [], [], "generated"

    def _run(self, model: ModelProto, cases: Sequence[Case]) -> Answers:
        if self._abandoned():
            raise ClosedError("the load was abandoned")
        weights, names = self._weights, [value.name for value in model.graph.output]
        program = lend(model, weights)
        lent = [
            (w.name, w.type, w.shape, weights.map(w.blob), False, False) for w in program.weights
        ]
        graph = weights.folder / program.graph if program.files else weights.map(program.graph)
        with self._maker.probe(graph, Optimised(lent, None, PLACEHOLDER.parent)) as session:
            return [
                sample(dict(zip(names, session.run(case, names), strict=True))) for case in cases
            ]


def _holding(rewrite: Rewrite, key: str, ladder: Sequence[str]) -> Sequence[str]:
    """Integers cannot hold a weight that is not finite, nor a very long sum."""
    try:
        rewrite.pack(rewrite.products[key], ladder[0])
    except ValueError:
        return ladder[-1:]
    return ladder


def _worth_it(precision: str, kernels: dict[str, float], which: str) -> float:
    spared = "" if precision == "float32" else "linear float32"
    share = sum(share for name, share in kernels.items() if name != spared)
    if share - kernels.get("attention float32", 0) < LEAST_SHARE:
        raise _Declined(f"less than {LEAST_SHARE:.0%} of its arithmetic {which}")
    return min(share, 1.0)


def announce(model: str, status: PrecisionStatus | None) -> None:
    if status and not status.share:
        _log.warning("model %r stays in float32: %s", model, status.note)
