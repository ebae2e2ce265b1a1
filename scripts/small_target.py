"""Train a small Qwen3-shaped target and its tokenizer on Python sources that are installed.

    python scripts/small_target.py DIR

Takes about a minute on an H100 and needs no network. Writes DIR/model, and DIR/chats.jsonl with the
model's own greedy continuations of source code. The head is then widened to Qwen3's real vocabulary
size with rows like those of its rarest tokens, so that a drafter's softmax has a real tail.
DIR/narrow is the model before that, in which the head costs the drafter about what a real one does.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT, ANSWER = 64, 184
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def read_sources(megabytes: float) -> list[str]:
    roots = [Path(package.__file__ or "").parent for package in (random, torch.nn, transformers)]
    paths = [path for root in roots for depth in ("*", "*/*") for path in root.glob(f"{depth}.py")]
    paths = sorted([*paths, *roots[-1].glob("models/[a-l]*/modeling_*.py")])
    random.Random(0).shuffle(paths)
    texts, size = [], 0
    for path in paths:
        if size > megabytes * 1e6:
            break
        texts.append(path.read_text(errors="ignore")[:40_000])
        size += len(texts[-1])
    return texts


def train_tokenizer(texts: list[str]) -> Any:
    specials = ["<|end|>", "<|user|>", "<|assistant|>", "<|mask|>"]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts[:500], 8192, show_progress=False, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token=specials[0], chat_template=TEMPLATE
    )


def chats(corpus: torch.Tensor, count: int) -> torch.Tensor:
    """Random stretches of source, each cut into a prompt and its answer."""
    starts = torch.randint(len(corpus) - PROMPT - ANSWER, (count, 1), device=DEVICE)
    text = corpus[starts + torch.arange(PROMPT + ANSWER, device=DEVICE)]
    end, user, assistant = (torch.full_like(starts, token) for token in range(3))
    return torch.cat([user, text[:, :PROMPT], end, assistant, text[:, PROMPT:], end], dim=1)


def train_model(corpus: torch.Tensor, vocabulary: int, seconds: float, rows: int) -> Any:
    config = transformers.Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        eos_token_id=0,
    )
    with torch.device(DEVICE):
        model = transformers.Qwen3ForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    began, steps, done = time.monotonic(), 0, 0.0
    while done < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(steps / 50, 1, 3 * (1 - done))
        batch = chats(corpus, rows)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        done = (time.monotonic() - began) / seconds
    print(f"target: loss {loss.item():.2f} after {steps} steps")
    return model.eval().requires_grad_(False).to(torch.bfloat16 if DEVICE == "cuda" else None)


def write_chats(path: Path, model: Any, tokenizer: Any, corpus: torch.Tensor, count: int) -> None:
    with path.open("w") as file:
        for prompts in chats(corpus, count)[:, : PROMPT + 3].split(4096):
            mask = torch.ones_like(prompts)
            whole = model.generate(prompts, attention_mask=mask, max_new_tokens=96, pad_token_id=0)
            parts = prompts.tolist(), whole[:, PROMPT + 3 :].tolist()
            texts = (tokenizer.batch_decode(part, skip_special_tokens=True) for part in parts)
            for prompt, answer in zip(*texts, strict=True):
                turns = {"user": prompt, "assistant": answer}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                file.write(json.dumps({"messages": messages}) + "\n")


def widen(model: Any, corpus: torch.Tensor, rows: int) -> None:
    known = model.config.vocab_size
    rarest = corpus.bincount(minlength=known)[4:].argsort()[:256] + 4
    model.resize_token_embeddings(rows, mean_resizing=False)
    head = model.lm_head.weight.detach()
    like = head[rarest].float()
    noise = torch.randn(rows - known, head.shape[1], device=DEVICE)
    head[known:] = like.mean(0) + 0.5 * like.std(0) * noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=30, help="time to train for")
    parser.add_argument("--megabytes", type=float, default=40, help="source text to read")
    parser.add_argument("--rows", type=int, default=128, help="chats in a training batch")
    parser.add_argument("--chats", type=int, default=8192, help="chats to write")
    parser.add_argument("--vocab", type=int, default=151936, help="rows of the saved head")
    args = parser.parse_args()
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()

    texts = read_sources(args.megabytes)
    tokenizer = train_tokenizer(texts)
    encoded = tokenizer.backend_tokenizer.encode_batch_fast(texts)
    corpus = torch.cat([torch.tensor(text.ids, dtype=torch.long) for text in encoded]).to(DEVICE)
    model = train_model(corpus, len(tokenizer), args.seconds, args.rows)
    tokenizer.save_pretrained(args.folder / "model")
    write_chats(args.folder / "chats.jsonl", model, tokenizer, corpus, args.chats)
    for part in (tokenizer, model):
        part.save_pretrained(args.folder / "narrow")
    widen(model, corpus, args.vocab)
    model.save_pretrained(args.folder / "model")


if __name__ == "__main__":
    main()
