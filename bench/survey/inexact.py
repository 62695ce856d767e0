"""How far `allow_inexact=True` lets a neighbour move the answers of the quantized MiniLM."""

import random

import numpy as np
from transformers import AutoTokenizer

import opstage
from bench import harness
from bench.survey.cases import Request
from bench.survey.drive import ask

TEXTS = 1000


def texts() -> list[Request]:
    """Runs of 2 to 24 words from the benchmarks' sentences."""
    tokenizer = AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    words, rng = " ".join(harness.SENTENCES).split(), random.Random(0)
    runs = (words[rng.randrange(len(words) - 1) :][: rng.randint(2, 24)] for _ in range(TEXTS))
    return [dict(tokenizer(" ".join(run), return_tensors="np")) for run in runs]


def cosine(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.vecdot(one, other) / np.linalg.norm(one, axis=-1) / np.linalg.norm(other, axis=-1)


async def measure(runtime: opstage.Runtime) -> str | None:
    """Print the cosines, or return why there are none."""
    path, requests = harness.minilm("onnx/model_quantized.onnx"), texts()
    alone = await runtime.load(path)
    batching = opstage.Batching(pad="sequence_length", allow_inexact=True)
    batched = await runtime.load(path, name="batched", batching=batching)
    solos, answers = [
        [answer["last_hidden_state"][0] for answer in await ask(model, requests)]
        for model in (alone, batched)
    ]
    status = (await batched.stats()).batching
    if status.padding != "passed":
        return f"the quantized MiniLM was not joined and padded with allow_inexact: {status.cause}"
    pairs = list(zip(solos, answers, strict=True))
    cosines = {
        "a text's mean embedding": [cosine(one.mean(0), other.mean(0)) for one, other in pairs],
        "one token's vector": np.concatenate([cosine(*pair) for pair in pairs]),
    }
    harness.print_table(
        "Quantized MiniLM with allow_inexact",
        ("cosine of batched to solo", "lowest", "median"),
        [(name, f"{np.min(v):.4f}", f"{np.median(v):.4f}") for name, v in cosines.items()],
    )
    return None
