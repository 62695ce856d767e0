"""Silero VAD, Whisper-tiny and SmolLM2, against each sequence alone on plain ONNX Runtime."""

import wave
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec

import anyio
import numpy as np
import onnxruntime
import pytest

import opstage
from examples.streamed_text import export
from examples.streamed_text import main as text
from examples.voice_activity import main as voice
from opstage.loader.hub import local_path
from tests.sequences.models import Alone, drive

pytestmark = pytest.mark.trio_only
needs_silero = pytest.mark.skipif(
    not find_spec("silero_vad"), reason="run: pip install --no-deps silero-vad"
)


def past(name):
    return name.replace("present", "past_key_values")


def syllables(pitch, seconds):
    """Vowels, which Silero takes for speech: a wavering buzz, shaped by three formants."""
    time = np.arange(int(seconds * voice.RATE)) / voice.RATE
    pitches = pitch * (1 + 0.15 * np.sin(7 * time))
    harmonics = np.arange(1, 30)[:, None]
    formants = 550 + 200 * np.sin(19 * time), 1400 + 400 * np.cos(13 * time), 2600
    gains = sum(1 / (1 + ((harmonics * pitches - centre) / 90) ** 2) for centre in formants)
    buzz = gains / harmonics * np.sin(2 * np.pi * harmonics * pitches.cumsum() / voice.RATE)
    return np.float32(0.5 * buzz.sum(0) * np.sin(12 * time) ** 2)


@needs_silero
async def test_silero_gives_64_streams_their_own_answers():
    rate, session = np.array(voice.RATE), onnxruntime.InferenceSession(voice.silero())
    scripts = [
        [{"input": frame, "sr": rate} for frame in voice.frames(syllables(90 + n, 0.3 + n / 200))]
        for n in range(64)
    ]
    alone = partial(Alone, session, lambda n: n[:-1], state=np.zeros((2, 1, 128), np.float32))
    async with opstage.open_runtime() as runtime:
        stats = await drive(await voice.load(runtime), scripts, alone, 1e-4)
    assert stats.batching.state == "proved"
    assert max(stats.batch_sizes) > 1


@needs_silero
async def test_the_voice_example_finds_speech_in_each_stream(tmp_path, capsys):
    silence = np.zeros(voice.RATE, np.float32)
    with wave.open(path := str(tmp_path / "call.wav"), "wb") as file:
        file.setparams((1, 2, voice.RATE, 0, "NONE", ""))
        file.writeframes(np.int16(np.concatenate([silence, syllables(120, 1), silence]) * 20000))
    await voice.main([path, "--copies", "3", "--speed", "inf"])
    lines = capsys.readouterr().out.splitlines()
    for copy in range(3):
        (begins, at), *_, (ends, until) = [
            (words[-4], float(words[-2])) for words in map(str.split, lines) if f"#{copy}:" in words
        ]
        assert (begins, ends) == ("begins", "ends")
        assert 1 <= at < until < 2.5


async def greedy(run, inputs, count):
    tokens = []
    for _ in range(count):
        ids = (await run(inputs))["logits"][:, -1:].argmax(-1)
        tokens.append(ids.item())
        inputs = inputs | {"input_ids": ids}
    return tokens


async def same_tokens(model, path, firsts, count, mask=None):
    async def advance(index):
        last = {"input_ids": np.array([ours[index][-1:]])} if ours[index] else {}
        run = partial(sequences[index].run, outputs=["logits"])
        ours[index] += await greedy(run, firsts[index] | last, 1)

    async def alone(inputs):
        seen = plain.position + inputs["input_ids"].shape[1]
        return plain.run(inputs | ({mask: np.ones((1, seen), np.int64)} if mask else {}))

    ours, session = [[] for _ in firsts], onnxruntime.InferenceSession(path)
    async with AsyncExitStack() as stack:
        sequences = [await stack.enter_async_context(model.sequence()) for _ in firsts]
        for _ in range(count):
            async with anyio.create_task_group() as group:
                for index in range(len(firsts)):
                    group.start_soon(advance, index)
    for index, first in enumerate(firsts):
        plain = Alone(session, past)
        assert ours[index] == await greedy(alone, first, count)
    assert len({*map(tuple, ours)}) > 1
    return await model.stats()


async def test_whisper_decodes_the_same_tokens():
    path = local_path("hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx")
    random, prompt = np.random.default_rng(0), np.array([[50258, 50259, 50359, 50363]])
    firsts = [
        {
            "input_ids": prompt[:, : 2 + n % 3],
            "encoder_hidden_states": np.float32(random.normal(0, 2, (1, 100, 384))),
        }
        for n in range(4)
    ]
    async with opstage.open_runtime(threads=1) as runtime:
        state = opstage.State({"present.*": "past_key_values.*"}, capacity=448)
        model = await runtime.load(path, state=state, batching=opstage.Batching())
        stats = await same_tokens(model, path, firsts, 8)
    assert (stats.batching.state, stats.batching.cause) == ("proved", "")
    assert max(stats.batch_sizes) == 4


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_smollm2_decodes_the_same_tokens_and_its_example_answers(capsys):
    path, tokenizer = export.exported(), text.read_tokenizer()
    questions = *text.QUESTIONS, "Shorten this. " + "The river rose and then it fell again. " * 12
    firsts = [{"input_ids": np.array([text.prompt_for(tokenizer, q)])} for q in questions]
    async with opstage.open_runtime() as runtime:
        stats = await same_tokens(
            await text.load(runtime, path), path, firsts, 40, "attention_mask"
        )
    assert (stats.batching.state, stats.batching.padding) == ("proved", "passed")
    await text.main(text.QUESTIONS[:2], most=10)
    assert "Paris" in capsys.readouterr().out
