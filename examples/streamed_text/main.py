"""Answer several questions at once with SmolLM2, and show each answer as it is written."""

import sys

import anyio
import numpy as np
from huggingface_hub import hf_hub_download
from rich.live import Live
from rich.text import Text
from tokenizers import Tokenizer

import opstage
from examples.streamed_text.export import REPOSITORY, exported

QUESTIONS = (
    "What is the capital of France?",
    "Name three animals that live in the sea.",
    "In one sentence, why do leaves change their colour in the autumn?",
    "Write a line of a poem about rain.",
)
END_OF_TURN = 2
CAPACITY = 1024


async def load(runtime, path):
    state = opstage.State(
        carry={"present.*": "past_key_values.*"}, capacity=CAPACITY, mask="attention_mask"
    )
    return await runtime.load(path, state=state, batching=opstage.Batching())


def read_tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def prompt_for(tokenizer, question):
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return list(tokenizer.encode(text).ids)


async def generate(model, prompt, most, on_token):
    """Greedy decoding. Any other sampling would go where `argmax` is."""
    async with model.sequence() as chat:
        ids = np.array([prompt])
        for _ in range(min(most, CAPACITY - len(prompt))):
            logits = (await chat.run({"input_ids": ids}))["logits"]
            ids = logits[:, -1:].argmax(-1)
            if ids.item() == END_OF_TURN:
                return
            on_token(ids.item())


async def main(questions, most=60):
    path, tokenizer = exported(), read_tokenizer()
    answers = [[] for _ in questions]

    def page():
        pairs = zip(questions, answers, strict=True)
        return Text("\n\n".join(f"> {q}\n{tokenizer.decode(list(ids))}" for q, ids in pairs))

    async with opstage.open_runtime() as runtime:
        model = await load(runtime, path)
        with Live(get_renderable=page, refresh_per_second=10):
            async with anyio.create_task_group() as group:
                for question, ids in zip(questions, answers, strict=True):
                    prompt = prompt_for(tokenizer, question)
                    group.start_soon(generate, model, prompt, most, ids.append)
        print("\nRuns by their number of sequences:", (await model.stats()).batch_sizes)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:] or QUESTIONS)
