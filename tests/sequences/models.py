"""Tiny models with state, and the same sequences run alone on plain ONNX Runtime."""

import anyio
import numpy as np
import onnx
import onnxruntime

import opstage
from tests.support import model_of

VOCABULARY = 50
CACHE = {"present.*": "past.*"}
SUM = opstage.State({"after": "total"})
SPIED_SUM = model_of("""
    g (float[n, 1] x, float[n, 1] total) => (float[n, 1] y, float[n, 1] after) {
        seen = demo.Spy(x)
        after = Add(total, seen)
        y = Neg(after)
    }""")
PLAIN_SUM = model_of("""
    g (float[n, 1] x, float[n, 1] total) => (float[n, 1] y, float[n, 1] after) {
        after = Add(total, x)
        y = Neg(after)
    }""")


def weighted(graph, **shapes):
    random, model = np.random.default_rng(0), onnx.load_from_string(model_of(graph))
    for name, shape in shapes.items():
        values = shape if isinstance(shape, np.ndarray) else random.normal(0, 0.4, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    return model.SerializeToString()


RECURRENT = weighted(
    """
    g (float[n, 4] x, float[1, n, 8] state) => (float[n, 8] y, float[1, n, 8] stateN) {
        zero = Constant<value = int64[1] {0}>()
        frame = Unsqueeze(x, zero)
        every, stateN = GRU<hidden_size = 8>(frame, w, r, "", "", state)
        y = Squeeze(stateN, zero)
    }""",
    w=(1, 24, 4),
    r=(1, 24, 8),
)


def fused_decoder(last="logits = MatMul(h2, head)", logits="batch, length, 50"):
    """Two layers of GroupQueryAttention, which takes its positions from the mask."""
    names = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    layers = "".join(
        f"""
        packed{n} = MatMul(h{n}, qkv{n})
        mixed{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (packed{n}, "", "", "past.{n}.key", "past.{n}.value", ends, total, cos, sin)
        h{n + 1} = Add(h{n}, mixed{n})"""
        for n in (0, 1)
    )
    angles = np.outer(np.arange(512), 100.0 ** -np.linspace(0, 1, 8))
    return weighted(
        f"""
        g (int64[batch, length] ids, int64[batch, total] mask,
           {", ".join(f'float[batch, 1, past, 16] "past.{name}"' for name in names)})
        => (float[{logits}] logits,
            {", ".join(f'float[batch, 1, total, 16] "present.{name}"' for name in names)}) {{
            one = Constant<value = int64[1] {{1}}>()
            second = Constant<value = int64 {{1}}>()
            counts = ReduceSum<keepdims = 0>(mask, one)
            lasts = Sub(counts, one)
            ends = Cast<to = 6>(lasts)
            shape = Shape(mask)
            width = Gather(shape, second)
            total = Cast<to = 6>(width)
            h0 = Gather(words, ids)
            {layers}
            {last}
        }}""",
        words=(VOCABULARY, 32),
        qkv0=(32, 64),
        qkv1=(32, 64),
        head=(32, VOCABULARY),
        cos=np.cos(angles),
        sin=np.sin(angles),
    )


def concat_decoder(positions=True, seen="And(spread, earlier)", last="logits = MatMul(flat, head)"):
    """One layer whose cache grows by Concat. Without `positions`, it counts them from the cache."""
    counted = "positions = Range(start, end, step)"
    return weighted(
        f"""
        g (int64[batch, length] ids, int64[batch, total] mask,
           {"int64[batch, length] positions," * positions} float[batch, 1, past, 16] "past.0")
        => (float[batch, length, 50] logits, float[batch, 1, total, 16] "present.0",
            float[batch, 1, length, total] attention) {{
            one = Constant<value = int64[1] {{1}}>()
            middle = Constant<value = int64[2] {{1, 2}}>()
            origin = Constant<value = int64 {{0}}>()
            step = Constant<value = int64 {{1}}>()
            third = Constant<value = int64 {{2}}>()
            never = Constant<value = float {{-1e30}}>()
            cached = Shape("past.0")
            start = Gather(cached, third)
            masked = Shape(mask)
            end = Gather(masked, step)
            {"" if positions else counted}
            word = Gather(words, ids)
            place = Gather(places, positions)
            h = Add(word, place)
            new = Unsqueeze(h, one)
            "present.0" = Concat<axis = 2>("past.0", new)
            keys = Transpose<perm = [0, 1, 3, 2]>("present.0")
            scores = MatMul(new, keys)
            columns = Range(origin, end, step)
            lines = Range(start, end, step)
            upright = Unsqueeze(lines, one)
            earlier = LessOrEqual(columns, upright)
            real = Cast<to = 9>(mask)
            spread = Unsqueeze(real, middle)
            seen = {seen}
            kept = Where(seen, scores, never)
            attention = Softmax(kept)
            mixed = MatMul(attention, "present.0")
            flat = Squeeze(mixed, one)
            {last}
        }}""",
        words=(VOCABULARY, 16),
        places=(512, 16),
        head=(16, VOCABULARY),
    )


def maskless_decoder(last="logits = MatMul(flat, head)"):
    """As Whisper's later steps are: it slices its positions at the cache's length."""
    return weighted(
        f"""
        g (int64[batch, length] ids, float[batch, 2, past, 8] "past.key",
           float[batch, 2, past, 8] "past.value")
        => (float[batch, length, 50] logits, float[batch, 2, total, 8] "present.key",
            float[batch, 2, total, 8] "present.value") {{
            zero = Constant<value = int64[1] {{0}}>()
            one = Constant<value = int64[1] {{1}}>()
            two = Constant<value = int64[1] {{2}}>()
            split = Constant<value = int64[4] {{0, 0, 2, 8}}>()
            merged = Constant<value = int64[3] {{0, 0, 16}}>()
            cached = Shape("past.key")
            start = Gather(cached, two)
            given = Shape(ids)
            count = Gather(given, one)
            end = Add(start, count)
            place = Slice(places, start, end, zero)
            word = Gather(words, ids)
            h = Add(word, place)
            heads = Reshape(h, split)
            new = Transpose<perm = [0, 2, 1, 3]>(heads)
            value = Tanh(new)
            "present.key" = Concat<axis = 2>("past.key", new)
            "present.value" = Concat<axis = 2>("past.value", value)
            keys = Transpose<perm = [0, 1, 3, 2]>("present.key")
            scores = MatMul(new, keys)
            attention = Softmax(scores)
            mixed = MatMul(attention, "present.value")
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            flat = Reshape(back, merged)
            {last}
        }}""",
        words=(VOCABULARY, 16),
        places=(512, 16),
        head=(16, VOCABULARY),
    )


MERGED = weighted(
    """
    g (int64[batch, length] ids, float[batch, frames, 16] audio, float[batch, past, 16] "past.own",
       float[batch, heard, 16] "past.heard", bool[1] use_cache_branch)
    => (float[batch, length, 50] logits, float[batch, total, 16] "present.own",
        float[batch, heard, 16] "present.heard") {
        one = Constant<value = int64[1] {1}>()
        h = Gather(words, ids)
        context, "present.own", "present.heard" = If(use_cache_branch) <
            then_branch = later () => (float[] a, float[] b, float[] c) {
                a = ReduceMax("past.heard", one)
                b = Concat<axis = 1>("past.own", h)
                c = Constant<value = float[0, 1, 16] {}>()
            },
            else_branch = first () => (float[] d, float[] e, float[] f) {
                f = Tanh(audio)
                d = ReduceMax(f, one)
                e = Identity(h)
            }>
        said = ReduceMean("present.own", one)
        both = Mul(said, context)
        mixed = Add(h, both)
        logits = MatMul(mixed, head)
    }""".replace("float[] ", "float[?, ?, 16] "),
    words=(VOCABULARY, 16),
    head=(16, VOCABULARY),
)

FUSED = opstage.State(CACHE, capacity=300, mask="mask")
CONCAT = opstage.State(CACHE, capacity=300, mask="mask", positions="positions")


class Alone:
    """Carries the state by hand, as a caller of ONNX Runtime does."""

    def __init__(self, model, carry=lambda name: name.replace("present", "past"), **first):
        is_session = isinstance(model, onnxruntime.InferenceSession)
        self.session = model if is_session else onnxruntime.InferenceSession(model)
        self.inputs = {info.name: info for info in self.session.get_inputs()}
        names = [info.name for info in self.session.get_outputs()]
        self.carry = {name: carry(name) for name in names if carry(name) in self.inputs}
        self.names, self.position = names, 0
        self.state = {name: self._zeros(name) for name in self.carry.values()} | first

    def _zeros(self, name):
        shape = self.inputs[name].shape
        return np.zeros([1, *(n if isinstance(n, int) else 0 for n in shape[1:])], np.float32)

    def run(self, inputs):
        count = next(iter(inputs.values())).shape[1]
        supplied = {
            "mask": np.ones((1, self.position + count), np.int64),
            "positions": self.position + np.arange(count)[None],
            "use_cache_branch": np.array([self.position > 0]),
        }
        feed = {name: value for name, value in supplied.items() if name in self.inputs}
        outputs = dict(
            zip(self.names, self.session.run(None, inputs | feed | self.state), strict=True)
        )
        self.state |= {fed: outputs[name] for name, fed in self.carry.items() if outputs[name].size}
        self.position += count
        return outputs


def tokens(seed, *counts):
    random = np.random.default_rng(seed)
    return [{"ids": random.integers(0, VOCABULARY, (1, count))} for count in counts]


async def drive(model, scripts, alone, tolerance=1e-4, **options):
    """Run each script in a sequence of its own, all at once, and compare every answer."""
    answers = [[] for _ in scripts]

    async def one(script, own):
        async with model.sequence() as sequence:
            for inputs in script:
                own.append(await sequence.run(inputs, **options))

    async with anyio.create_task_group() as group:
        for script, own in zip(scripts, answers, strict=True):
            group.start_soon(one, script, own)
    for script, own in zip(scripts, answers, strict=True):
        plain = alone()
        for inputs, outputs in zip(script, own, strict=True):
            right = plain.run(inputs)
            assert outputs
            for name, value in outputs.items():
                np.testing.assert_allclose(value, right[name], tolerance, tolerance, strict=True)
    return await model.stats()
