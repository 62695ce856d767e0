"""Streams and decoders as sequences, against callers that carry their state themselves.

The limit is the same work batched by hand, in lockstep, on a thread that does nothing else.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

import anyio
import numpy as np

import opstage
from bench import harness, peers, sequence_peers
from bench.harness import CORES
from bench.sequence_peers import BoundDecoder, BoundSilero, Whisper
from examples.streamed_text import export
from examples.streamed_text import main as text
from examples.voice_activity import main as voice

LIMIT, LOOP = "by hand, in lockstep (limit)", "plain loop with I/O binding"
POSITIONS = range(32, 257, 32)
"""Where the decoder's sequences start."""


def main(argv):
    parser = harness.parser(__doc__, rounds=3, seconds=0.3)
    parser.add_argument(
        "--only",
        choices=WORK,
        action="append",
        help="all by default; --quick leaves out the decoder",
    )
    parser.add_argument("--tokens", type=int, default=12, help="for each sequence in a turn")
    options = parser.parse_args(argv)
    if options.quick:
        options.tokens, options.only = 1, options.only or ["silero", "whisper"]
    for name in options.only or WORK:
        harness.run(options.loop, WORK[name], options)


async def race(steps, count):
    """Steps a second, when each of these is awaited `count` times."""

    async def repeat(step):
        for _ in range(count):
            await step()

    start = time.perf_counter()
    async with anyio.create_task_group() as group:
        for step in steps:
            group.start_soon(repeat, step)
    return len(steps) * count / (time.perf_counter() - start)


def lockstep(make, rows, count):
    """Steps a second by hand. `make(rows)` gives a step of a batch, for each thread to repeat."""
    steps = [make(part) for part in rows]
    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(lambda step: step(), steps))
        start = time.perf_counter()
        list(pool.map(lambda step: [step() for _ in range(count)], steps))
    return sum(map(len, rows)) * count / (time.perf_counter() - start)


def by_hand(make, sessions, rows, count):
    """One batch on all threads, or a part of it on each."""
    narrow, wide = sessions
    parts = [part for n in range(CORES) if (part := rows[n::CORES])]
    return {
        "wide": partial(lockstep, partial(make, wide), [rows], count),
        "narrow": partial(lockstep, partial(make, narrow), parts, count),
    }


def on_threads(make, sessions, rows, count):
    """A caller for each row. Steps take turns on all threads, or go side by side on one each."""

    async def turn(session, slots):
        limiter, steps = anyio.CapacityLimiter(slots), [make(session, [row]) for row in rows]
        calls = [partial(anyio.to_thread.run_sync, step, limiter=limiter) for step in steps]
        await race(calls, 1)
        return await race(calls, count)

    narrow, wide = sessions
    return {"wide": partial(turn, wide, 1), "narrow": partial(turn, narrow, CORES)}


async def report(title, unit, contenders, options):
    """Each contender has one or more settings, and is given its best."""
    turns = {(name, key): turn for name, each in contenders.items() for key, turn in each.items()}
    if not options.quick:
        for _ in range(2):  # This also ends the trial of its batching.
            await contenders["opstage"][""]()
    medians = await harness.medians(turns, options.rounds, *[0] * options.quick)
    rates = {name: max(medians[name, key] for key in each) for name, each in contenders.items()}
    rivals = [rate for name, rate in rates.items() if not name.startswith(("opstage", LIMIT))]
    rows = [
        (
            name,
            f"{rate:,.1f}",
            f"{rate / max(rivals):.2f}",
            f"{rate / rates[LIMIT]:.0%}" if LIMIT in rates else "",
        )
        for name, rate in rates.items()
    ]
    harness.print_table(title, ("", f"{unit}/s", "ratio to best peer", "of the limit"), rows)


def sessions_of(path):
    return peers.session(path, 1, False), peers.session(path)


async def silero(options):
    async def ours(streams, count):
        async with AsyncExitStack() as stack:
            calls = [await stack.enter_async_context(model.sequence()) for _ in range(streams)]
            return await race([partial(call.run, inputs) for call in calls], count)

    async def theirs(call):
        return (await harness.closed_loop(call, 64, options.seconds)).rate

    inputs, sessions = sequence_peers.silero_inputs(1), sessions_of(voice.silero())
    count = max(int(options.seconds * 200), 1)
    async with opstage.open_runtime() as runtime, peers.open_peers(voice.silero()) as others:
        model = await voice.load(runtime)
        # The peers are spared the passing on of their state.
        whole = inputs | {"state": np.zeros((2, 1, 128), np.float32)}
        calls = await others.tuned(lambda: whole, 64, options)
        del calls[peers.FLOOR]
        contenders = {
            "opstage": {"": partial(ours, 64, count)},
            **{name: {"": partial(theirs, call)} for name, call in calls.items()},
            LIMIT: by_hand(BoundSilero, sessions, range(64), count),
        }
        await report("Silero VAD, 64 streams", "frames", contenders, options)
        contenders = {
            "opstage": {"": partial(ours, 1, 8 * count)},
            LOOP: by_hand(BoundSilero, sessions, range(1), 8 * count),
        }
        await report("Silero VAD, one stream", "frames", contenders, options)


async def greedy(sequence, inputs):
    logits = (await sequence.run(inputs, outputs=["logits"]))["logits"]
    inputs["input_ids"] = logits[:, -1:].argmax(-1)


async def decoder(options):
    async def ours(positions):
        async with AsyncExitStack() as stack:
            steps = []
            for position in positions:
                initial = dict.fromkeys(caches, sequence_peers.cache(position))
                sequence = await stack.enter_async_context(model.sequence(initial))
                steps.append(partial(greedy, sequence, {"input_ids": np.array([[position]])}))
            await race(steps, 1)
            return await race(steps, count)

    path, count = export.exported(), options.tokens
    async with opstage.open_runtime() as runtime:
        model = await text.load(runtime, path)
        sessions, genai = sessions_of(path), sequence_peers.genai_models(path)
        caches = [info.name for info in model.inputs if info.name.startswith("past")]
        positions = POSITIONS[:2] if options.quick else POSITIONS
        contenders = {
            "opstage": {"": partial(ours, positions)},
            "threads, with I/O binding": on_threads(BoundDecoder, sessions, positions, count),
            "threads, with onnxruntime-genai": on_threads(
                sequence_peers.genai_step, genai, positions, count
            ),
            LIMIT: by_hand(BoundDecoder, sessions, positions, count),
        }
        title = f"SmolLM2-135M, {len(positions)} sequences at different positions"
        await report(title, "tokens", contenders, options)
        contenders = {
            "opstage": {"": partial(ours, positions[-1:])},
            LOOP: by_hand(BoundDecoder, sessions, positions[-1:], count),
        }
        await report("SmolLM2-135M, one sequence", "tokens", contenders, options)


async def whisper(options):
    async def ours(prompts):
        async with AsyncExitStack() as stack:
            steps = []
            for length in prompts:
                sequence = await stack.enter_async_context(model.sequence())
                await greedy(sequence, inputs := Whisper.first_inputs(1, length))
                inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:, :0]
                steps.append(partial(greedy, sequence, inputs))
            await race(steps, 2)
            return await race(steps, count)

    path, count = sequence_peers.whisper_decoder(), 2 * options.tokens
    sessions = sessions_of(path)
    async with opstage.open_runtime() as runtime:
        state = opstage.State({"present.*": "past_key_values.*"}, capacity=448)
        model = await runtime.load(path, state=state, batching=opstage.Batching())
        level, apart = [4] * 8, range(4, 4 + 8 * 30, 30)
        contenders = {
            "opstage": {"": partial(ours, level)},
            "threads": on_threads(Whisper, sessions, level, count),
            LIMIT: by_hand(Whisper, sessions, level, count),
        }
        title = "Whisper-tiny's merged decoder, 8 sequences"
        await report(f"{title} at one position", "tokens", contenders, options)
        contenders = {  # With no mask, these cannot be batched by hand.
            "opstage": {"": partial(ours, apart)},
            "threads": on_threads(Whisper, sessions, apart, count),
        }
        await report(f"{title} at different positions", "tokens", contenders, options)
        contenders = {
            "opstage": {"": partial(ours, [4])},
            "plain loop": by_hand(Whisper, sessions, [4], count),
        }
        await report("Whisper-tiny's merged decoder, one sequence", "tokens", contenders, options)


WORK = {"silero": silero, "decoder": decoder, "whisper": whisper}
