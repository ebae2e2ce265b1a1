"""Time `generate` on one device, with a target of random weights at a real shape.

    python scripts/benchmark_generate.py qwen3-8b [--rows 2048] [--decoder stock]

Prompts have 128 tokens, and answers from 64 to 1,024. The time runs from the first row read to the
last written, so it has the start-up check, prefill and the last, half-empty batches. Only making
the weights is left out. `stock` is the way of targets without continuous batching.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from small_target import TEMPLATE
from workloads import TARGETS

from dflash_jax.config.keys import build
from dflash_jax.data.records import Records
from dflash_jax.data.sources import Dataset
from dflash_jax.generation import in_process
from dflash_jax.generation.job import generate
from dflash_jax.target.decoding.interface import Request
from dflash_jax.target.decoding.stock import StockDecoder
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.isolation import torch_defaults
from dflash_jax.target.load import Target

PROMPT, SHORTEST, LONGEST = 128, 64, 1024
SPECIALS = ["<|end|>", "<|user|>", "<|assistant|>"]


def random_target(shape: str) -> Target:
    """Its words are the numbers of its tokens."""
    config = transformers.AutoConfig.for_model(**TARGETS[shape])
    names = [*SPECIALS, *map(str, range(len(SPECIALS), config.vocab_size))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(names)}, "3")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIALS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=SPECIALS[0], chat_template=TEMPLATE
    )
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return Target(model, TargetInfo(shape, False, config, tokenizer, frozenset({0}), None, {}))


class DrawnLengths(in_process.InProcess):
    """Random weights never end an answer, so each gets a length that the decoder cannot use."""

    requests: list[Request]

    def _request(self, walk: Any, question: Any) -> Request:
        request = super()._request(walk, question)
        request.limit = random.Random(question.number).randint(SHORTEST, LONGEST)
        self.requests.append(request)
        return request


@torch_defaults()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=TARGETS)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--decoder", choices=["best", "stock"], default="best")
    parser.add_argument("--fp8", action="store_true", help="as target.precision=fp8")
    args = parser.parse_args()
    target, dice, chosen = random_target(args.shape), random.Random(0), []
    if args.fp8:
        target.use_fp8()
    choose = StockDecoder if args.decoder == "stock" else in_process.choose_decoder

    def noting(*arguments: Any) -> Any:
        chosen.append((decoder := choose(*arguments)).description)
        return decoder

    in_process.choose_decoder = noting
    config = build({"target.model": args.shape, "generate.max_new_tokens": LONGEST})
    encoder = target.info.encoder(config.data, target.info.max_positions)
    words = range(len(SPECIALS), len(target.embedding))
    rows = [
        {"prompt": " ".join(map(str, dice.choices(words, k=PROMPT - len(SPECIALS))))}
        for _ in range(args.rows)
    ]
    writer = DrawnLengths(config, encoder, lambda: [target])
    writer.requests = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        generate(config, Dataset((Records(rows),)), Path(folder) / "chats.jsonl", writer)
        seconds = time.perf_counter() - began
    tokens = sum(len(request.answer) for request in writer.requests)
    result = {"shape": args.shape, "decoder": chosen[0], "rows": len(writer.requests)}
    result |= {"prompt_tokens": len(writer.requests[0].prompt), "answer_tokens": tokens}
    print(
        json.dumps(result | {"seconds": round(seconds, 1), "tokens_per_s": round(tokens / seconds)})
    )


if __name__ == "__main__":
    main()
