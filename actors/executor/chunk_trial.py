"""Find out at load whether a prompt gives the same answer when it is run a part at a time.

Nothing in a graph whose cache grows by Concat says so. Its tokens may attend to later ones, or its
exporter may have traced away the causal mask for steps after the first.
"""

from functools import partial

import numpy as np

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.plan import Plan
from opstage.device.batching.compare import COARSE, EXACT, difference
from opstage.device.sequences.carrying import token_outputs
from opstage.errors import OpstageError
from opstage.values import DTYPES, Outputs

_PROMPT = np.array([[0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 1, 0]])
"""Zeros and ones, which any vocabulary has."""
_CHUNK = 4


async def chunks_agree(executor: Executor, core: _core.Executor, plan: Plan, coarse: bool) -> bool:
    """Run a made-up prompt whole and in parts, and compare its answers and its caches."""
    assert plan.carrying
    inputs, random = {}, np.random.default_rng(0)
    for info in executor.step_signature.inputs:
        if info.optional:
            continue
        if info.kind != "tensor" or info.element == "string":
            return False
        shape = [dim if isinstance(dim, int) else 1 for dim in info.shape or ()]
        has_tokens = info.name in plan.carrying.tokens
        if has_tokens:
            if isinstance((info.shape or ())[1], int):
                return False
            shape[1] = _PROMPT.size
        values = random.normal(size=shape) if "float" in info.element else np.ones(shape)
        if has_tokens and "float" not in info.element:
            values = (values.T * _PROMPT.T).T
        inputs[info.name] = np.array(values, DTYPES[info.element], order="C")
    names = token_outputs(plan.carrying, plan.signature)
    names = [*dict.fromkeys([*names, *(each.output for each in plan.carrying.carried)])]
    answers = []
    try:
        for chunk in _PROMPT.size, _CHUNK:
            if not (sequence := core.open_sequence([None] * len(plan.carrying.carried), 0, 0)):
                return False
            reply: Reply[Outputs] = executor.own_reply()
            try:
                sequence.probe(chunk)
                core.submit_step(core.prepare(inputs, names, None), sequence, 0, reply, 1, False)
                answers.append(await executor.supervisor.wait(reply))
            finally:
                sequence.close()
    except (OpstageError, MemoryError, _core.Error):
        return False
    coarse |= bool(plan.verdict and plan.verdict.coarse)
    compare = partial(difference, answers[0], answers[1], COARSE if coarse else EXACT)
    return not await executor.supervisor.offload(compare)
