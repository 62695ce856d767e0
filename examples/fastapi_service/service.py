"""A FastAPI service that compares sentences. Its lifespan opens the runtime and loads MiniLM."""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

import opstage

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

Text = Annotated[str, Field(max_length=2000)]


class Comparison(BaseModel):
    query: Text
    candidates: Annotated[list[Text], Field(min_length=1, max_length=64)]


protocol = opstage.asgi_app()


@asynccontextmanager
async def lifespan(app):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(
            f"hf://{REPOSITORY}/onnx/model.onnx",
            name="minilm",
            batching=opstage.Batching(max_size=16, pad="sequence_length"),
        )
        protocol.runtime = runtime
        yield {"model": model, "tokenizer": tokenizer}


app = FastAPI(lifespan=lifespan)
app.mount("/models", protocol)


async def embed(state, text):
    tokens = state.tokenizer.encode(text, padding=None)
    inputs = {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }
    outputs = await state.model.run(inputs, wait=False)
    vector = outputs["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


@app.post("/rank")
async def rank(body: Comparison, request: Request):
    """The candidates, most like the query first. Texts that wait together share a batch."""
    try:
        texts = body.query, *body.candidates
        query, *vectors = await asyncio.gather(*(embed(request.state, text) for text in texts))
    except opstage.OverloadedError as error:
        raise HTTPException(503, str(error)) from error
    scores = (np.array(vectors) @ query).tolist()
    ranked = sorted(zip(scores, body.candidates, strict=True), reverse=True)
    return [{"text": text, "score": round(score, 3)} for score, text in ranked]
