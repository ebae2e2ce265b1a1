"""Model-written logs of one narrow service, and what three drafters gain on its traffic.

    python -m scripts.benchmarks.service DIR --target MODEL --general RUN [--vllm COMMAND]

The service is a bicycle shop's help desk, with a long system prompt and a tool. RUN is a general
drafter, such as the reference task's. It is adapted to the logs, and a new one is trained on them
for a minute longer, since it has drills. τ and the speed-up are on other conversations. It prints
one JSON object.
"""

import argparse
import json
import random
import shlex
import sys
from pathlib import Path
from typing import Any

import dflash_jax
from dflash_jax.servers.vllm import running
from scripts.benchmarks import commands, servers

_PARTS = "chain", "saddle", "tyre", "brake pad", "pedal", "lamp", "lock", "helmet", "pump", "rack"
_MAKES = "Alder", "Brook", "Corvid", "Dune", "Ember", "Fjord", "Gale", "Heath"
_STATES = "being packed", "shipped", "delivered", "delayed at the depot", "returned"
_QUESTIONS = (
    "Where is my order {order}? I need the {part} by the weekend.",
    "The {part} in order {order} arrived damaged. What can I do?",
    "I would like to return the {part} from order {order}.",
    "Was I charged twice for order {order}?",
    "Can I still change the address of order {order}?",
)
_FOLLOW_UPS = (
    "What would another {part} cost, and how long is its warranty?",
    "Please sum that up in an email that I can keep.",
    "Which of your rules applies here?",
)
_TOOL = {"name": "find_order", "parameters": {"order": {"type": "string"}}}
Row = dict[str, Any]


def system_prompt() -> str:
    dice = random.Random(0)
    products = [
        f"- {make} {part}: {dice.randint(9, 140)} euros, {dice.choice([6, 12, 24])} months' cover"
        for make in _MAKES
        for part in _PARTS
    ]
    return "\n".join(
        [
            "You are the help desk of Spoke & Rim, a shop for bicycle parts. Be polite and exact.",
            f"You may call this tool between <tool_call> and </tool_call>: {json.dumps(_TOOL)}",
            "Rules: returns are free within 30 days. Damaged goods are replaced once we have a "
            "photo. Refunds take five working days. An address can change until the order ships.",
            "Our products:",
            *products,
        ]
    )


def conversation(number: int) -> Row:
    dice = random.Random(number)
    order, part = f"SR-{dice.randint(10000, 99999)}", f"{dice.choice(_MAKES)} {dice.choice(_PARTS)}"
    found = {"order": order, "item": part, "state": dice.choice(_STATES)}
    found["paid"] = f"{dice.randint(9, 140)} euros"
    found["ordered"] = f"2026-{dice.randint(1, 12):02}-{dice.randint(1, 28):02}"
    turns = [
        ("user", dice.choice(_QUESTIONS).format(order=order, part=part)),
        ("tool", json.dumps(found)),
        ("user", dice.choice(_FOLLOW_UPS).format(part=part)),
    ]
    messages = [{"role": "system", "content": system_prompt()}]
    for role, content in turns:
        messages += [{"role": role, "content": content}, {"role": "assistant", "content": ""}]
    return {"messages": messages}


def write_logs(args: argparse.Namespace) -> tuple[Path, Path]:
    """A row for each request, as a gateway saves it. The second file is held out."""
    prompts, chats = args.folder / "prompts.jsonl", args.folder / "chats.jsonl"
    rows = map(conversation, range(args.conversations + 64))
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    asked = "generate.history=own", "generate.max_new_tokens=256"
    commands.run("generate", "--target", args.target, "--data", prompts, "--out", chats, *asked)
    paths = args.folder / "log.jsonl", args.folder / "held-out.jsonl"
    with paths[0].open("w") as log, paths[1].open("w") as held_out:
        for row in map(json.loads, chats.read_bytes().splitlines()):
            for place in range(2, len(row["messages"]), 2):
                *history, answer = row["messages"][: place + 1]
                request = {"messages": [{k: m[k] for k in ("role", "content")} for m in history]}
                choice = {"message": answer, "finish_reason": answer["finish_reason"]}
                logged = {"request": request, "response": {"choices": [choice]}}
                print(json.dumps(logged), file=log if row["source_row"] > 64 else held_out)
    return paths


def speedups(args: argparse.Namespace, drafters: dict[str, Any], data: Path) -> dict[str, Any]:
    flags, every = [*servers.beside_others(8, 8), "--max-model-len", "4096"], {}
    for name, drafter in drafters.items():
        export = dflash_jax.export_drafter(drafter, args.folder / f"{name}-export")
        every[name] = [*args.vllm, *shlex.split(export.commands["vLLM"])[1:], *flags]
    every["plain"] = [*args.vllm, "serve", args.target, *flags]
    with running(every, args.folder) as urls:
        return {
            name: dflash_jax.bench_server(urls[name], data, urls["plain"], prompts=24)["results"]
            for name in drafters
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", required=True, metavar="MODEL")
    parser.add_argument("--general", required=True, metavar="RUN")
    parser.add_argument("--vllm", type=shlex.split, metavar="COMMAND", help="default: τ alone")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--conversations", type=int, default=3000)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    servers.exit_on_termination()

    log, held_out = write_logs(args)
    recipes = {
        "adapted": ("adapt", f"drafter.init_from={args.general}", "--minutes", args.minutes),
        "new": ("best", "--minutes", args.minutes + 1),
    }
    drafters = {"general": args.general} | {name: args.folder / name for name in recipes}
    for name, recipe in recipes.items():
        commands.run(
            "train", *recipe, "--out", drafters[name], "--target", args.target, "--data", log
        )
    results = commands.evaluated(*drafters.values(), "--data", held_out)
    keys = "accept_length", "interval", "by_kind"
    found = {name: {k: x[k] for k in keys} for name, x in zip(drafters, results, strict=True)}
    print(json.dumps(found), file=sys.stderr, flush=True)  # in case a server fails
    for name, served in speedups(args, drafters, held_out).items() if args.vllm else ():
        found[name]["served"] = served
    print(json.dumps(found))


if __name__ == "__main__":
    main()
