"""Find speech in many live streams at once, with Silero VAD."""

import argparse
import wave
from importlib.metadata import distribution

import anyio
import numpy as np

import opstage

RATE, FRAME, CONTEXT = 16_000, 512, 64
"""Silero takes each frame of 32 ms after the last 4 ms of the one before."""
BEGINS, ENDS = 0.5, 0.35
"""Speech begins above one probability, and ends below another."""


def silero():
    return str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))


async def load(runtime):
    return await runtime.load(
        silero(),
        batching=opstage.Batching(shared=["sr"], axes={"state": 1, "stateN": 1}),
        state=opstage.State(carry={"stateN": "state"}),
    )


def read(path):
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must be 16-bit mono at 16 kHz; convert it first")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def frames(samples):
    padded = np.concatenate([np.zeros(CONTEXT, np.float32), samples])
    return [
        padded[None, at : at + CONTEXT + FRAME] for at in range(0, len(samples) - FRAME + 1, FRAME)
    ]


async def listen(model, name, samples, speed):
    """Take a recording's frames at the times when a microphone would give them."""
    rate, speaking, began = np.array(RATE), False, anyio.current_time()
    async with model.sequence() as call:
        for number, frame in enumerate(frames(samples)):
            seconds = number * FRAME / RATE
            await anyio.sleep_until(began + seconds / speed)
            probability = (await call.run({"input": frame, "sr": rate}))["output"].item()
            if speaking != (now := probability > (ENDS if speaking else BEGINS)):
                print(f"{name}: speech {'begins' if now else 'ends'} at {seconds:.2f} s")
            speaking = now


async def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", help="WAV files: 16-bit, mono, 16 kHz")
    parser.add_argument("--copies", type=int, default=1, help="streams for each recording")
    parser.add_argument("--speed", type=float, default=1, help="times real time")
    options = parser.parse_args(argv)
    recordings = {path: read(path) for path in options.recordings}
    async with opstage.open_runtime() as runtime:
        model = await load(runtime)
        async with anyio.create_task_group() as group:
            for path, samples in recordings.items():
                for copy in range(options.copies):
                    group.start_soon(listen, model, f"{path} #{copy}", samples, options.speed)
        print("Runs by their number of streams:", (await model.stats()).batch_sizes)


if __name__ == "__main__":
    anyio.run(main)
