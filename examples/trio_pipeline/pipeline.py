"""A station help point: MiniLM matches each question to an answer, and Piper speaks it."""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
import trio
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opstage

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ANSWERS = json.loads(Path(__file__).with_name("answers.json").read_text("utf-8"))
QUESTIONS = ["How do I pay for my journey?", "I left my umbrella on a seat", "I need a coffee"]


async def embed(model, tokenizer, text):
    tokens = tokenizer.encode(text, padding=None)
    outputs = await model.run(
        {
            "input_ids": [tokens.ids],
            "attention_mask": [tokens.attention_mask],
            "token_type_ids": [tokens.type_ids],
        }
    )
    vector = outputs["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


async def match(model, questions, matched):
    """The first step. It waits whenever the second falls behind."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    vectors = np.array([await embed(model, tokenizer, text) for text in ANSWERS])
    async with matched:
        for number, question in enumerate(questions, 1):
            best = np.argmax(vectors @ await embed(model, tokenizer, question))
            await matched.send((number, question, list(ANSWERS)[best]))


async def speak(model, matched, folder):
    """The second step. Piper reads phonemes, with a pad after each."""
    voice = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_text("utf-8"))
    scales = [voice["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    async for number, question, answer in matched:
        ids = [voice["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{ANSWERS[answer]}$")]
        outputs = await model.run({"input": [ids], "input_lengths": [len(ids)], "scales": scales})
        path = folder / f"answer-{number}.wav"
        await trio.to_thread.run_sync(save, path, outputs["output"], voice["audio"]["sample_rate"])
        print(f"{question} -> {answer} ({path})")


def save(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


async def main(questions, folder):
    folder.mkdir(parents=True, exist_ok=True)
    async with opstage.open_runtime() as runtime:
        minilm = await runtime.load(f"hf://{MINILM}/onnx/model.onnx")
        piper = await runtime.load(f"hf://{VOICES}/{VOICE}")
        send, receive = trio.open_memory_channel(2)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(match, minilm, questions, send)
            nursery.start_soon(speak, piper, receive, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--output", type=Path, default=Path("answers"), help="a folder for sound")
    options = parser.parse_args()
    trio.run(main, options.questions, options.output)
