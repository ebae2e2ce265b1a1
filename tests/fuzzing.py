"""Mutates good input for the parsers that we wrote. Each must give a result or a clear error.

A fuzzer yields, for each case, whether the input was accepted.

python -m tests.fuzzing rows|config|drafter|store SECONDS
"""

import contextlib
import faulthandler
import gzip
import json
import logging
import random
import sys
import tempfile
import time
from pathlib import Path

import yaml

from dflash_jax.config import keys, sources
from dflash_jax.errors import UserError

ODD = [
    *(None, True, False, 0, 1, -1, 2, 7, 2**31, 10**30, 0.5, 1e308, float("nan"), float("inf")),
    *(
        "",
        " ",
        "\0",
        "\ud800",
        "~x",
        "assistant",
        "[",
        "{}",
        "null",
        "</think>",
        "<|end|>",
        "a" * 5000,
    ),
    *([], {}, [[]], [None], [1, 2], ["a"], [{}], {"a": {}}, {"role": "tool"}, "yarn", "llama3"),
]
MARKS = [bytes([b]) for b in b'[]{}",:\n\\\0\xff&*!|-#%~='] + [
    b"\xef\xbb\xbf",
    b"1e999",
    b"9" * 5000,
]


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return mutated(value, rng) if value and rng.random() < 0.2 else value


def scrambled(data, rng):
    for _ in range(rng.choice([0, 0, 1, 1, 3])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        middle = rng.choice([b"", rng.choice(MARKS), rng.randbytes(1), data[other : other + 20]])
        data = data[:at] + middle + data[at + rng.choice([0, 1, 1, 9, len(data)]) :]
    return data


def rows(folder, rng):
    from dflash_jax.data.prepare import open_store
    from dflash_jax.data.sources import find_data
    from tests.data.test_sources import parquet, zstd
    from tests.data.test_templates import reasoning
    from tests.real_templates import WITH_TOOLS, encoder_of

    seeds = [
        WITH_TOOLS,
        reasoning("Q", "A", "Q", "A"),
        {
            "conversations": [
                {"from": "human", "value": [{"text": "Q"}]},
                {"from": "gpt", "value": "A"},
            ],
            "system": "S",
        },
        {"instruction": "Q", "input": "I", "output": "A", "history": [["Q", "A"]]},
        {"input_ids": [9, 10, 11], "loss_mask": [0, 1, 1], "labels": [1]},
        {"text": "some words"},
    ]
    while True:
        encoder = encoder_of(
            rng.choice(["qwen3", "gptoss", "deepseekv3", "gemma4_v9"]),
            rng.choice([None, True, False]),
        )
        for _ in range(50):
            given = [seeds[-1], *(mutated(rng.choice(seeds), rng) for _ in range(2))]
            text = rng.choice(["\n".join(map(json.dumps, given)), json.dumps(given, indent=1)])
            data = text.encode(rng.choice(["utf-8", "utf-8", "utf-16"]))
            data = rng.choice([data] * 6 + [gzip.compress(data), zstd(data), parquet(seeds[:1])])
            (folder / "data").write_bytes(scrambled(data, rng))
            accepted = False
            with contextlib.suppress(UserError):
                data = find_data("data.path", str(folder / "data"))
                store = open_store(folder / "store", str(rng.random()), data, encoder, 1)
                counts = store.summary
                assert counts["rows"] == counts["kept"] + sum(counts["skipped"].values())
                assert store.token_counts(len(encoder.tokenizer)).sum() == counts["tokens"]
                accepted = True
            yield accepted


def config(folder, rng):
    seeds = [yaml.safe_load(path.read_text()) for path in sources.recipes().values()]
    while True:
        text = yaml.safe_dump(
            mutated(rng.choice(seeds), rng), default_flow_style=rng.random() < 0.5
        )
        (folder / "run.yaml").write_bytes(scrambled(text.encode(), rng))
        word = f"{rng.choice(list(keys.KEYS))}={rng.choice(ODD)!a}".replace("'", "")
        word = scrambled(word.encode(), rng).decode(errors="surrogateescape")
        key, _, value = word.partition("=")
        accepted = False
        with contextlib.suppress(UserError):
            given = sources.gather(
                *rng.choice([(str(folder / "run.yaml"), {}), (None, {key: value})])
            )
            assert keys.check(given) == given
            keys.build(given)
            accepted = True
        yield accepted


def drafter(folder, rng):
    from dflash_jax.drafter.rope import RopeScaling, frequencies
    from dflash_jax.drafter.variants import VARIANTS
    from dflash_jax.formats.engine import Stored, read_export, write_export
    from dflash_jax.formats.engine_config import config_of, spec_of
    from tests.numeric import random_weights, spec_with

    seeds = []
    for name, kind in VARIANTS.items():
        spec = spec_with(variant=kind(), rope_scaling=RopeScaling("yarn", 4.0, 64, 1.0, 4.0, 32.0))
        write_export(folder / name, Stored(spec, random_weights(spec), {}), {"target": "t"})
        own = json.loads((folder / name / "config.json").read_text())
        theirs = {"speculators_model_type": name, "aux_hidden_state_layer_ids": [1, 3]}
        seeds += [(name, own), (name, theirs | {"transformer_layer_config": own})]
    while True:
        name, seed = rng.choice(seeds)
        (folder / name / "config.json").write_bytes(
            scrambled(json.dumps(mutated(seed, rng)).encode(), rng)
        )
        accepted = False
        with contextlib.suppress(UserError):
            spec = read_export(folder / name).spec
            assert spec_of(config_of(spec, "float32"), name) == spec
            assert (frequencies(spec.head_dim, spec.rope_theta, spec.rope_scaling)[0] >= 0).all()
            accepted = True
        yield accepted


def store(folder, rng):
    from dflash_jax.data.packs import PackStream
    from dflash_jax.data.store import TokenStore
    from tests.data.test_prepare import prepare
    from tests.tiny_models import write_chats

    prepare(write_chats(folder / "chats.jsonl", 12))
    whole = {path: path.read_bytes() for path in sorted((folder / "store").iterdir())}
    while True:
        path = rng.choice(list(whole))
        data = whole[path]
        if path.suffix == ".json":
            data = json.dumps(mutated(json.loads(data), rng)).encode()
        path.write_bytes(scrambled(data, rng))
        accepted = False
        with contextlib.suppress(UserError):
            opened = TokenStore(folder / "store")
            if len(documents := opened.split(2)[0]):
                pack = PackStream(opened, documents, 1024, 0)[0]
                assert opened.token_counts(264).sum() >= pack.used > 0
            assert path.suffix == ".json" or path.read_bytes() == whole[path]
            accepted = True
        path.write_bytes(whole[path])
        yield accepted


PARSERS = {parser.__name__: parser for parser in (rows, config, drafter, store)}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    name, deadline, cases = sys.argv[1], time.monotonic() + float(sys.argv[2]), 0
    folder = Path(tempfile.mkdtemp())  # kept, with the input that failed
    print(f"{name}: seed {(seed := random.randrange(2**32))}, in {folder}", flush=True)
    for _ in PARSERS[name](folder, random.Random(seed)):
        faulthandler.dump_traceback_later(30, exit=True)  # a hang
        cases += 1
        if time.monotonic() > deadline:
            break
    print(f"{name}: {cases:,} cases, no fault")
