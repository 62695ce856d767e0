"""The stress benchmark's sequences. Each answer is the sum of the sequence's own tokens so far."""

import itertools
from functools import partial

import anyio
import numpy as np
import onnx.parser

import opstage
from bench.stress_models import with_ballast
from bench.stress_operations import ABANDONED, WrongAnswerError
from bench.stress_sleep import WithSleep

CAPACITY = 100
_CACHE = "float[n, 1, past, 16] {0}_k, float[n, 1, past, 16] {0}_v"
_GROWING = opstage.State({"new_*": "old_*"}, CAPACITY, mask="mask")
_KINDS = {
    "fixed": (
        opstage.State({"new": "old"}),
        "float[n, 1, 16] old",
        "float[n, 1, 16] new",
        "step = ReduceSum(x, one) new = Add(old, step) sum = Identity(new)",
    ),
    "concat": (
        _GROWING,
        "int64[n, seen] mask, float[n, past, 16] old_k",
        "float[n, seen, 16] new_k",
        "new_k = Concat<axis = 1>(old_k, x) sum = ReduceSum(new_k, one)",
    ),
    # With queries of zero, attention gives the mean of the values.
    "fused": (
        _GROWING,
        f"int64[n, seen] mask, {_CACHE.format('old')}",
        _CACHE.format("new").replace("past", "seen"),
        """counts = ReduceSum<keepdims = 0>(mask, one) lasts = Sub(counts, one)
        ends = Cast<to = 6>(lasts) shape = Shape(mask) width = Gather(shape, second)
        total = Cast<to = 6>(width) zeros = Sub(x, x)
        mean, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>
            (zeros, x, x, old_k, old_v, ends, total)
        real = Cast<to = 1>(counts) scale = Unsqueeze(real, rest) sum = Mul(mean, scale)""",
    ),
}


def talker(kind, version):
    """Its answers are the sums times its version, for the last of a step's tokens."""
    _, carried, next_state, body = _KINDS[kind]
    length = "length" if kind == "fused" else 1
    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[n, length, 16] x, {carried}) => (float[n, {length}, 16] y, {next_state})
        <int64[1] one = {{1}}, int64 second = {{1}}, int64[2] rest = {{1, 2}},
         float version = {{{version}}}> {{ {body} y = Mul(sum, version) }}""").SerializeToString()
    return with_ballast(graph) if kind == "fused" else graph


class WithSequences(WithSleep):
    async def begin(self, random):
        await super().begin(random)
        self._talkers, self._swapping = {}, anyio.Lock()
        for kind, (state, *_) in _KINDS.items():
            options = {"state": state, "batching": opstage.Batching(8)}
            load = partial(self._runtime.load, talker(kind, 1), name=kind, **options)
            if kind == "fused":
                load = partial(self._load_lazy, kind, talker(kind, 1), options)
            self._talkers[kind] = await load()

    async def end(self, random):
        for kind, model in self._talkers.items():
            for _ in range(2):
                await self._converse(kind, random)
            await model.unload()
        await super().end(random)

    async def converse(self, random):
        """It gives up on steps or on the whole, never both: when `asyncio.timeout` and an anyio
        scope around it end in one turn of the loop, neither catches the cancellation."""
        kind = random.choice([*_KINDS])
        if random.random() < ABANDONED:
            return await self._within(random, 0.02, self._converse(kind, random, patient=True))
        return await self._converse(kind, random)

    async def swap_talker(self, random):
        model = self._talkers[kind := random.choice([*_KINDS])]
        async with self._swapping:
            await model.swap(talker(kind, model.version + 1))
        return "done"

    async def _converse(self, kind, random, patient=False):
        async def step(tokens):
            x = np.repeat(np.float32(tokens)[None, :, None], 16, axis=2)
            fits = kind == "fixed" or len(said) + len(tokens) <= CAPACITY
            try:
                y = (await sequence.run({"x": x}))["y"][0, -1] / sequence.version
            except opstage.InvalidInputError:
                if fits:
                    raise
                return
            said.extend(tokens)
            if not fits or not np.allclose(y, sum(said), rtol=0, atol=0.25):
                raise WrongAnswerError(f"a {kind} sequence's sum is {y[0]}, after {said}")

        said = []
        async with self._talkers[kind].sequence() as sequence:
            counts = itertools.chain(
                [random.choice((1, 3, 70))], random.choices((1, 40), (9, 1), k=7)
            )
            for count in counts:
                tokens = random.choices(range(1, 100), k=count)
                call = step(tokens)
                await (call if patient else self._perhaps_abandon(random, 2e-3, call))
        return "done"
