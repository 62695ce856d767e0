"""Load a model with batching, have many callers use it, and check each answer."""

from collections import Counter
from typing import NamedTuple

import anyio

import opstage
from bench.survey.cases import Case, Request
from bench.survey.plain import TOLERANCE, Answer, Truth, difference

CALLERS = 16
MOST_PASSES = 8
"""Over a model's requests. A trial that is still open after these counts as not joining."""
OUTCOMES = {"proved": "proved", "passed": "tried", "single": "stopped", "trial": "undecided"}


class Result(NamedTuple):
    name: str
    source: str
    sound: bool
    ignores_padding: bool
    outcome: str
    """One of the values of `OUTCOMES`, or "refused"."""
    cause: str = ""
    padding: str = "off"
    joined: bool = False
    """Requests were seen to share a run after the trial, and the model still joins."""
    answers: int = 0
    wrong: int = 0
    """Requests that failed, or got another answer than they get alone."""


async def ask(
    model: opstage.Model, requests: list[Request], outputs: list[str] | None = None
) -> list[Answer | opstage.OpstageError]:
    """Each caller sends the next request as soon as its last one is answered."""
    answers: dict[int, Answer | opstage.OpstageError] = {}
    queue = enumerate(requests)

    async def caller() -> None:
        for number, request in queue:
            try:
                answers[number] = dict(await model.run(request, outputs=outputs))
            except opstage.OpstageError as error:
                answers[number] = error

    async with anyio.create_task_group() as group:
        for _ in range(CALLERS):
            group.start_soon(caller)
    return [answers[number] for number in range(len(requests))]


async def drive(runtime: opstage.Runtime, case: Case, truth: Truth) -> Result:
    """Send all the requests until no trial is open, and then once more."""
    known = case.name, case.source, truth.sound, truth.ignores_padding
    try:
        model = await runtime.load(case.path, batching=opstage.Batching(**case.traffic.options))
    except opstage.LoadError as error:
        return Result(*known, "refused", str(error))

    answers = wrong = 0
    after = await model.stats()
    for _ in range(MOST_PASSES):
        before = after
        given = await ask(model, truth.requests, case.traffic.outputs)
        answers += len(given)
        wrong += sum(
            isinstance(answer, Exception) or difference(answer, solo) > TOLERANCE
            for answer, solo in zip(given, truth.solos, strict=True)
        )
        after = await model.stats()
        if "trial" not in (before.batching.state, before.batching.padding):
            break
    await model.unload()

    status = after.batching
    sizes = Counter(after.batch_sizes) - Counter(before.batch_sizes)
    shared_a_run = max(sizes, default=0) > case.traffic.most_rows
    joined = shared_a_run and status.state in ("proved", "passed")
    outcome = OUTCOMES[status.state]
    return Result(*known, outcome, status.cause, status.padding, joined, answers, wrong)
