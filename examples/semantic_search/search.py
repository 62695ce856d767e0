"""Semantic search with two variants of MiniLM, each ending in its own native op named Pool."""

import argparse
import asyncio
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opstage

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
POOLS = {name: Path(__file__).with_name(f"{name}_pool.cpp") for name in ("mean", "cls")}

DOCUMENTS = [
    "Let the dough rise overnight in the fridge, then bake it in a covered pot.",
    "Simmer the lentils with cumin and garlic until they fall apart.",
    "Patch the inner tube, refit the tyre and pump it up to pressure.",
    "A squeaking chain needs cleaning and a drop of oil on every link.",
    "Air scatters short wavelengths of sunlight more than long ones.",
    "The Moon's gravity pulls the oceans into two bulges that circle the Earth.",
    "Move blocking calls to a worker thread so that the event loop stays responsive.",
    "An index lets the database find rows without reading the whole table.",
    "Water tomato plants deeply and pinch out their side shoots.",
    "Put a little of each pay cheque into a low-cost pension fund.",
]
QUERIES = [
    "How do I make bread?",
    "My bike has a flat",
    "What causes the tides?",
    "SQL query is too slow",
]


def pooled_minilm():
    """The bytes of MiniLM, with demo::Pool between its last layer and its output."""
    tokens = ["batch_size", "sequence_length"]
    pool = opstage.op_model(
        "demo",
        "Pool",
        "float32, int64 -> float32",
        inputs={"last_hidden_state": [*tokens, 384], "attention_mask": tokens},
        outputs={"embedding": ["batch_size", 384]},
    )
    return opstage.join_models(f"hf://{REPOSITORY}/onnx/model.onnx", pool)


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def tokenize(tokenizer, text):
    tokens = tokenizer.encode(text, padding=None)
    return {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }


async def embed(model, tokenizer, texts):
    """A unit vector for each text. Each is a request of its own, and all are sent at once."""
    answers = await asyncio.gather(*(model.run(tokenize(tokenizer, text)) for text in texts))
    vectors = np.concatenate([answer["embedding"] for answer in answers])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def search(model, tokenizer, queries):
    """The nearest document to each query, and their cosine similarity."""
    vectors = await embed(model, tokenizer, [*queries, *DOCUMENTS])
    scores = vectors[: len(queries)] @ vectors[len(queries) :].T
    return [(DOCUMENTS[row.argmax()], row.max()) for row in scores]


async def main(graph, tokenizer, queries):
    async with opstage.open_runtime() as runtime:
        print("Building the two Pool ops and loading the models...", file=sys.stderr)
        models = await asyncio.gather(
            *(runtime.load(graph, name=name, ops=[source]) for name, source in POOLS.items())
        )
        started = time.perf_counter()
        results = await asyncio.gather(*(search(model, tokenizer, queries) for model in models))
        took = time.perf_counter() - started

    for query, *hits in zip(queries, *results, strict=True):
        print(f"\n{query}")
        for name, (document, score) in zip(POOLS, hits, strict=True):
            print(f"  {name:<4}  {score:.2f}  {document}")
    requests = len(models) * (len(queries) + len(DOCUMENTS))
    print(f"\n{requests} concurrent requests to {len(models)} models took {took * 1000:.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES, help="questions of your own")
    queries = parser.parse_args().queries
    print(f"Fetching {REPOSITORY} (90 MB, kept for next time)...", file=sys.stderr)
    try:
        graph, tokenizer = pooled_minilm(), load_tokenizer()
    except (OSError, opstage.LoadError) as error:
        sys.exit(f"could not fetch {REPOSITORY} from Hugging Face: {error}")
    asyncio.run(main(graph, tokenizer, queries))
