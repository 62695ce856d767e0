"""`precision=` against float32, other engines' int8, and the limit of the products alone.

OpenVINO needs the `peers` extra, and `--only public` the files of `bench.precision_exports`.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
from huggingface_hub import hf_hub_download

import opstage
from bench import (
    harness,
    load,
    peers,
    precision_exports,
    precision_peers,
    precision_speech,
    sequences,
)
from bench import sequence_peers as decoders
from bench.harness import CORES
from bench.precision_peers import OpenVino
from examples.streamed_text import export
from examples.streamed_text import main as text
from opstage import _core
from opstage.cli import compare
from opstage.cli.tensors import read_inputs
from opstage.device.precision.choice import instruction_set

PLAIN = "opstage, as exported"
ENCODER = (384, 1152), (384, 384), (384, 1536), (1536, 384)
"""The matrices of a layer of MiniLM, and of Whisper-tiny's encoder."""
DECODER = [(576, 116_736)] * 2
"""As many weights as SmolLM2 has, in matrices that no cache holds, as none holds the model."""
POSITION = 128


def main(argv):
    parser = harness.parser(__doc__, rounds=3, seconds=0.25)
    parser.add_argument("--only", choices=WORK, action="append", help="all but public by default")
    options = parser.parse_args(argv)
    default = ["minilm"] if options.quick else ["minilm", "whisper", "decoder"]
    print(f"The tuned kernels use {instruction_set()}.")
    for name in options.only or default:
        harness.run(options.loop, WORK[name], options)


def kernels_of(status):
    return ", ".join(
        f"{name} {share:.0%}" for name, share in status.kernels.items() if share > 0.005
    )


async def ours(runtime, path, **options):
    """The model in each precision that this CPU makes faster."""
    models = {PLAIN: await runtime.load(path, **options)}
    for precision in "float32", "bf16", "int8":
        model = await runtime.load(path, precision=precision, **options)
        status = (await model.stats()).precision
        print(f"{precision}: {kernels_of(status) or status.note}")
        if status.share:
            models[f"opstage, {precision}"] = model
    return models


def engine_files(name, path, options):
    files = {"ONNX Runtime, float32": path}
    if not options.quick:
        files["ONNX Runtime, dynamic int8"] = precision_peers.dynamic_int8(name, path)
        files["ONNX Runtime, 8-bit MatMulNBits"] = precision_peers.blockwise_int8(name, path)
    return files


def limits(models, matrices, rows, options, formats=None):
    """Rows a second, if every core did nothing but these products."""

    def rate(form):
        seconds = options.seconds / 10
        rates = {
            shape: _core.product_rate(form, instruction_set(), rows, *shape, seconds)
            for shape in set(matrices)
        }
        return CORES / sum(k * n / rates[k, n] for k, n in matrices)

    forms = formats or [name.removeprefix("opstage, ") for name in models if name != PLAIN]
    return {f"limit of the products, {form}": partial(rate, form) for form in forms}


def per(count, turns):
    return {name: lambda turn=turn: turn() / count for name, turn in turns.items()}


async def rate_of(call, seconds):
    return (await harness.closed_loop(call, 1, seconds)).rate


async def report(title, unit, turns, options, column="", notes=None):
    rates = await harness.interleave(turns, options.rounds, *[0] * options.quick)
    rows = [
        (
            name,
            f"{harness.median(values):,.{0 if min(values) > 100 else 1}f}",
            f"{harness.median([a / b for a, b in zip(values, rates[PLAIN], strict=True)]):.2f}",
            *([notes.get(name, "")] if column else []),
        )
        for name, values in rates.items()
    ]
    harness.print_table(title, ("", f"{unit}/s", "ratio", *filter(None, [column])), rows)


def lowest_cosine(right, got):
    pairs = (
        (np.float64(a).ravel(), np.float64(b).ravel()) for a, b in zip(right, got, strict=True)
    )
    return min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)


async def minilm(options):
    def pooled(batch, hidden):
        mask = batch["attention_mask"][..., None]
        return list((hidden * mask).sum(1) / mask.sum(1))

    async def served(model):
        async def one(index):
            answers[index] = (await model.run(singles[index]))["last_hidden_state"].mean(1)

        answers = [None] * len(singles)
        async with anyio.create_task_group() as group:
            for index in range(len(singles)):
                group.start_soon(one, index)
        return answers

    async def busy(model):
        return (await load.closed_loop(lambda: model.run(feed()), feed)).rate

    def offline(session, batches):
        return load.offline(session, pool, batches).rate

    path, requests = harness.minilm(), load.traffic(64 if options.quick else 384, 0, 0)
    feed, tokens = load.Feed(requests), np.mean([*map(load.length_of, requests)])
    singles = sorted(requests[:64], key=load.length_of, reverse=True)
    files = engine_files("minilm", path, options)
    files["ONNX Runtime, the published int8 file"] = harness.minilm("onnx/model_quantized.onnx")
    calibration = load.traffic(64, 0, 1)
    vino = {} if options.quick else precision_peers.openvino_files("minilm", path, calibration)
    sessions = {name: peers.session(file, 1, False) for name, file in files.items()}
    sessions |= {name: OpenVino(file, side_by_side=True) for name, file in vino.items()}
    async with opstage.open_runtime() as runtime:
        models = await ours(runtime, path, batching=load.BATCHING)
        answers = {name: await served(model) for name, model in models.items()}
        turns = {name: partial(busy, model) for name, model in models.items()}
        with ThreadPoolExecutor(CORES) as pool:
            for name, session in sessions.items():
                batches = load.sorted_batches(singles, 256)
                answers[name] = [r for b in batches for r in pooled(b, session.run(None, b)[0])]
                budgets = (256,) if options.quick else (128, 256, 512)
                some = partial(load.sorted_batches, requests[:96])
                best = max(budgets, key=lambda budget, s=session: offline(s, some(budget)))
                turns[name] = partial(offline, session, load.sorted_batches(requests, best))
            for turn in turns.values():
                await harness.interleave({"": turn}, 1 - options.quick, 0)
            turns |= per(tokens, limits(models, ENCODER * 6, 192, options))
            cosines = {n: f"{lowest_cosine(answers[PLAIN], a):.5f}" for n, a in answers.items()}
            title = "MiniLM, short queries: 64 callers, and the peers offline on sorted batches"
            await report(title, "requests", turns, options, "lowest cosine", cosines)
        query = harness.tokenize()
        sessions = {name: peers.session(file) for name, file in files.items()}
        sessions |= {name: OpenVino(file) for name, file in vino.items()}
        calls = {name: partial(model.run, query) for name, model in models.items()}
        calls |= {name: partial(peers.blocking, each, query) for name, each in sessions.items()}
        for call in calls.values():
            await call()
        turns = {name: partial(rate_of, call, options.seconds) for name, call in calls.items()}
        length = load.length_of(query)
        turns |= per(length, limits(models, ENCODER * 6, length, options))
        await report(f"MiniLM, one caller, {length} tokens", "requests", turns, options)


async def whisper(options):
    async def heard(model):
        return [(await model.run(inputs, outputs=["last_hidden_state"]))["last_hidden_state"]]

    async def theirs(session):
        return session.run(["last_hidden_state"], inputs)

    path = hf_hub_download(precision_speech.WHISPER, "onnx/encoder_model.onnx")
    inputs = {"input_features": precision_speech.features(precision_speech.speak())}
    sessions = {n: peers.session(f) for n, f in engine_files("whisper", path, options).items()}
    vino = precision_peers.openvino_files("whisper", path, [inputs])
    sessions |= {name: OpenVino(file) for name, file in vino.items()}
    async with opstage.open_runtime() as runtime:
        models = await ours(runtime, path)
        calls = {name: partial(heard, model) for name, model in models.items()}
        calls |= {name: partial(theirs, session) for name, session in sessions.items()}
        hidden = {name: await call() for name, call in calls.items()}
        transcribe = precision_speech.Transcriber()
        words = {name: transcribe(*answer) for name, answer in hidden.items()}
        print(f"In float32 it hears: {words[PLAIN]}")
        for name in (name for name in words if words[name] != words[PLAIN]):
            print(f"{name}: {words[name]}")
        notes = {
            name: f"{lowest_cosine(hidden[PLAIN], answer):.5f}, "
            + ("the same" if words[name] == words[PLAIN] else "another")
            for name, answer in hidden.items()
        }
        turns = {name: partial(rate_of, call, options.seconds) for name, call in calls.items()}
        turns |= per(1500, limits(models, ENCODER * 4, 192, options))
        title = "Whisper-tiny's encoder, one caller; the limit leaves out attention"
        await report(title, "windows", turns, options, "cosine, transcript", notes)


async def decoder(options):
    async def generate(model):
        async with model.sequence() as chat:
            inputs = {"input_ids": np.arange(100, 100 + POSITION)[None]}
            step = partial(sequences.greedy, chat, inputs)
            await sequences.race([step], 2)
            return await sequences.race([step], count)

    def by_hand(make, model):
        step = make(model, [POSITION])
        step()
        start = time.perf_counter()
        for _ in range(count):
            step()
        return count / (time.perf_counter() - start)

    async def choices(model):
        """The likeliest token after each of a text's."""
        async with model.sequence() as chat:
            return (await chat.run({"input_ids": np.array([prompt])}))["logits"].argmax(-1)

    path, count = export.exported(), 2 if options.quick else 24
    prompt = text.prompt_for(text.read_tokenizer(), " ".join(harness.SENTENCES))
    files = engine_files("smollm2", path, options)
    state = opstage.State({"present.*": "past_key_values.*"}, text.CAPACITY, "attention_mask")
    async with opstage.open_runtime() as runtime:
        models = await ours(runtime, path, state=state, batching=opstage.Batching())
        turns = {name: partial(generate, model) for name, model in models.items()}
        chosen = {name: await choices(model) for name, model in models.items()}
        for name, file in files.items():
            session = peers.session(file)
            turns[name] = partial(by_hand, decoders.BoundDecoder, session)
            empty = np.zeros((1, 3, 0, 64), np.float32)
            inputs = {info.name: empty for info in session.get_inputs()[2:]}
            inputs |= {"input_ids": [prompt], "attention_mask": [[1] * len(prompt)]}
            chosen[name] = session.run(["logits"], inputs)[0].argmax(-1)
        if file := files.get(name := "ONNX Runtime, 8-bit MatMulNBits"):
            genai = decoders.genai_models(file)[-1]
            turns["onnxruntime-genai, int8"] = partial(by_hand, decoders.genai_step, genai)
            chosen["onnxruntime-genai, int8"] = chosen[name]
        turns |= limits(models, DECODER, 1, options, ["int8_wide"])
        notes = {name: f"{(each == chosen[PLAIN]).mean():.0%}" for name, each in chosen.items()}
        title = f"SmolLM2-135M, one sequence, from position {POSITION}"
        await report(title, "tokens", turns, options, "same next token", notes)


async def public(options):
    rows = []
    for repository, (_, exporter) in precision_exports.MODELS.items():
        folder = precision_exports.folder_of(repository)
        given = [read_inputs([str(file)]) for file in sorted(folder.glob("*.npz"))]
        seconds = options.seconds * options.rounds
        path = str(folder / "model.onnx")
        plain, *others = await compare.compare(path, given, {}, None, False, seconds, str)
        rows += (
            (
                repository,
                exporter,
                each.precision,
                kernels_of(each.status),
                f"{plain.seconds / each.seconds:.2f}",
                f"{each.status.error:.2g}",
                f"{each.errors['output']:.2g}",
            )
            for each in others
            if each.status.share
        )
    columns = "", "exporter", "precision", "kernels", "speed", "error at load", "on real text"
    harness.print_table("Public models, one caller (ratio to the model as exported)", columns, rows)


WORK = {"minilm": minilm, "whisper": whisper, "decoder": decoder, "public": public}
