"""Writing answers: by `generate`, and by vLLM on the same prompts and lengths.

Prompts have 128 tokens, and answers from 64 to 1,024. The time runs from the first prompt to the
last answer, so it has prefill and the last, half-empty batches. Ours also has the decoder's
start-up check and the capture of its graphs; vLLM's start is left out. Both first answer a few
prompts, so that their kernels are compiled.
"""

import json
import random
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from dflash_jax.config.keys import build
from dflash_jax.config.sampler import GREEDY
from dflash_jax.data.records import Records
from dflash_jax.data.sources import Dataset
from dflash_jax.decoding.choice import choose_decoder
from dflash_jax.decoding.interface import Demand, Request
from dflash_jax.generation.chats import ChatInProgress, Question
from dflash_jax.generation.in_process import InProcess
from dflash_jax.generation.job import answering, finish
from dflash_jax.generation.tokens import Completions
from dflash_jax.servers.vllm import running
from dflash_jax.target.isolation import torch_defaults
from scripts.benchmarks import targets

ROWS, PROMPT, SHORTEST, LONGEST = 2048, 128, 64, 1024
_IN_FP8 = "--quantization", "fp8", "--kv-cache-dtype", "fp8"


def answer_length(row: int) -> int:
    """Random weights end no answer sensibly, so each gets a length that no scheduler can use."""
    return random.Random(row).randint(SHORTEST, LONGEST)


class _DrawnLengths(InProcess):
    requests: list[Request]

    def _request(self, chat: ChatInProgress, question: Question) -> Request:
        request = super()._request(chat, question)
        request.limit, request.stops = answer_length(question.number), frozenset()
        self.requests.append(request)
        return request


@torch_defaults()
def measure(shape: str, precision: str, rows: int | None = None) -> dict[str, Any]:
    target = targets.random_target(shape)
    if precision == "fp8":
        target.use_fp8()
    config = build({"target.model": shape, "generate.max_new_tokens": LONGEST})
    encoder = target.info.encoder(config.data, target.info.max_positions)
    choose_decoder(target, Demand(PROMPT, rows=1, cache_in_fp8=target.in_fp8))
    data = Dataset((Records(targets.random_prompts(target.info, rows or ROWS, PROMPT)),))
    writer = _DrawnLengths(config, Completions(encoder, config.generate, GREEDY), lambda: [target])
    writer.requests = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        finish(answering(config, data, Path(folder) / "chats.jsonl"), writer)
        return _rate(sum(len(request.answer) for request in writer.requests), began)


def measure_vllm(
    vllm: Sequence[str], shape: str, precision: str, concurrencies: Sequence[int], folder: Path
) -> Iterator[dict[str, Any]]:
    info, model, most = targets.target_info(shape), folder / f"{shape}-config", max(concurrencies)
    targets.save_without_weights(info, model)
    prompts = [
        f"<|user|>{row['prompt']}<|end|><|assistant|>"
        for row in targets.random_prompts(info, ROWS, PROMPT)
    ]
    work = [(ids, answer_length(n)) for n, ids in enumerate(info.tokenizer(prompts).input_ids, 1)]
    command = [
        *(*vllm, "serve", str(model), "--load-format", "dummy"),
        *("--max-model-len", str(PROMPT + LONGEST), "--max-num-seqs", str(most)),
        *("--max-cudagraph-capture-size", str(most), "--gpu-memory-utilization", "0.93"),
        *(_IN_FP8 if precision == "fp8" else ()),
    ]
    with running({f"writing-{precision}": command}, folder) as urls:
        [url] = urls.values()
        _complete(url, [(prompt, 4) for prompt, _ in work[:most]], most)  # to warm up
        for concurrency in concurrencies:
            began = time.perf_counter()
            yield {"concurrency": concurrency} | _rate(_complete(url, work, concurrency), began)


def _complete(url: str, work: Sequence[tuple[list[int], int]], concurrency: int) -> int:
    """Returns the tokens written. `work` has each prompt with its answer's length."""
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt: list[int], length: int) -> int:
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with client.open(request, timeout=600) as response:
            return json.load(response)["usage"]["completion_tokens"]

    with ThreadPool(concurrency) as pool:
        return sum(pool.starmap(ask, work, chunksize=1))


def _rate(tokens: int, began: float) -> dict[str, Any]:
    seconds = time.perf_counter() - began
    return {"tokens_per_s": round(tokens / seconds), "tokens": tokens, "seconds": round(seconds, 1)}
