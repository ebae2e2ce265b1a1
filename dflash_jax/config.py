"""Every setting of a run, with its type, default and meaning. None means derived."""

import dataclasses
from typing import Any, Literal

Term = Literal["ce", "kl", "reverse_kl", "js", "tv", "nla", "lk"]


def _key(default: Any, meaning: str, *, fixed: bool = False, **bounds: float) -> Any:
    """`fixed` keys cannot change on resume. Bounds are `least`, `above` and `most`."""
    metadata = {"meaning": meaning, "fixed": fixed, **bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class TargetConfig:
    model: str = _key("", "Folder or hub id of the transformers model to speed up.")
    gpus: list[int] | None = _key(
        None, "GPUs that run copies of the target. Default: about half of them.", least=0
    )
    gpus_per_replica: int | None = _key(
        None, "GPUs that one copy is spread over. Default: as few as hold it.", least=1
    )
    dtype: Literal["fp32", "bf16"] | None = _key(
        None, "The target's precision. Default: bf16 on a GPU, fp32 on a CPU."
    )
    trust_remote_code: bool = _key(False, "Run Python code that comes with the model.")
    compile: bool | None = _key(
        None, "Run the target as compiled layers in a CUDA graph. Default: where that works."
    )


@dataclasses.dataclass(frozen=True)
class DataConfig:
    path: str | list[str] = _key("", "The rows to train on: files, folders, globs or hub ids.")
    weights: list[float] | None = _key(
        None,
        "Each source's share of an epoch's tokens. Default: every row once.",
        fixed=True,
        above=0,
    )
    max_rows: int | None = _key(None, "Use a seeded sample of this many rows.", fixed=True, least=1)
    eval_path: str | list[str] | None = _key(
        None, "Chats or prompts to evaluate on. Default: held-out chats."
    )
    max_length: int | None = _key(
        None,
        "Longer chats are cut. Default: pack_tokens, or the target's limit if lower.",
        fixed=True,
        least=4,
    )
    pack_tokens: int | None = _key(
        None,
        "Tokens in a pack of chats. Default: 4096, or max_length if higher.",
        fixed=True,
        least=4,
        most=2**20,
    )
    thinking: bool | None = _key(
        None, "The chat template's enable_thinking. Default: the template's own.", fixed=True
    )
    eval_prompts: int | None = _key(
        None,
        "Prompts to evaluate on; 0 turns evaluation off. Default: 64, at most a tenth of the data.",
        fixed=True,
        least=0,
    )
    eval_tokens: int = _key(256, "Longest answer in evaluation.", fixed=True, least=2)
    max_skipped: float = _key(
        0.1, "Stop if more than this share of rows, and more than 10, is unusable.", least=0, most=1
    )
    feature_cache: bool | str = _key(
        False, "Keep the target's features on disk: true for the run folder, or a folder to share."
    )


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    kind: Literal["dflash", "dflash2", "dspark"] | None = _key(
        None, "The drafter's architecture. Default: dflash.", fixed=True
    )
    layers: int | None = _key(None, "Depth. Default: 5.", fixed=True, least=1, most=64)
    block_size: int | None = _key(
        None,
        "Slots in a block, the anchor's included. Default: 16; 7 for dspark.",
        fixed=True,
        least=2,
        most=256,
    )
    target_layers: list[int] | None = _key(
        None, "Zero-based target layers to read. Default: one per drafter layer.", fixed=True
    )
    layer_types: list[Literal["full", "sliding"]] | None = _key(
        None, "Each layer's attention. Default: sliding with a window, else full.", fixed=True
    )
    window: int | None = _key(None, "Tokens that a sliding layer sees.", fixed=True, least=1)
    causal: bool | None = _key(
        None, "Hide a block's later slots. Default: in sliding layers only.", fixed=True
    )
    mask_token_id: int | None = _key(
        None, "Fills undrafted slots. Default: a spare row or unused special token.", fixed=True
    )
    heads: int | None = _key(None, "Query heads. Default: from the target.", fixed=True, least=1)
    kv_heads: int | None = _key(
        None, "Key and value heads. Default: from the target.", fixed=True, least=1
    )
    head_dim: int | None = _key(None, "Head size. Default: from the target.", fixed=True, least=2)
    intermediate_size: int | None = _key(
        None, "MLP width. Default: from the target.", fixed=True, least=1
    )
    rope_theta: float | None = _key(
        None, "RoPE base. Default: from the target.", fixed=True, above=0
    )
    vocabulary: int | None = _key(
        None,
        "Draft only this many of the data's commonest tokens. Only vLLM serves that.",
        fixed=True,
        least=2,
    )
    init_from: str | None = _key(
        None, "A drafter to start from: a run, checkpoint, export or hub id.", fixed=True
    )


@dataclasses.dataclass(frozen=True)
class LossConfig:
    terms: dict[Term, float] | None = _key(
        None, "Weight of each loss term. Default: ce; dspark has its own.", above=0
    )
    labels: Literal["data", "target"] = _key(
        "data", "The labels of ce: the data's tokens, or the target's top ones."
    )
    weighting: Literal["decay", "dpace"] | None = _key(
        None, "How a block's slots are weighted. Default: dpace; decay with a gamma or dspark."
    )
    gamma: float | None = _key(
        None,
        "Decay gives slot k exp(-(k-1)/gamma). Default: 4, 5, 7 for blocks of 8, 10, 16.",
        above=0,
    )
    vocabulary: Literal["all", "seen"] = _key(
        "seen", "The tokens that the loss's softmax runs over: all, or those in the data."
    )


@dataclasses.dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "muon"] = _key("muon", "The optimizer.", fixed=True)
    lr: float | None = _key(
        None,
        "Peak learning rate. Default: 0.0006 for adamw, 0.068/sqrt(hidden size) for muon.",
        above=0,
    )
    schedule: Literal["cosine", "linear", "wsd"] = _key(
        "linear", "How the rate falls after the warm-up; wsd holds it until the last fifth."
    )
    warmup: float = _key(0.04, "Share of the steps over which the rate rises.", least=0, most=1)
    weight_decay: float = _key(0.0, "Decoupled weight decay, on matrices only.", least=0)
    clip: float = _key(1.0, "Largest gradient norm; 0 turns clipping off.", least=0)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    steps: int | None = _key(None, "Optimizer steps. Default: enough for the epochs.", least=0)
    epochs: float | None = _key(None, "Passes over the data. Default: 6.", above=0, most=1e6)
    anchors: int = _key(512, "Blocks drafted in each pack.", fixed=True, least=1, most=2**20)
    packs_per_step: int | None = _key(
        None,
        "Packs in a step, over all devices. Default: one per device, or enough to pay for Muon.",
        fixed=True,
        least=1,
    )
    gpus: list[int] | None = _key(
        None, "GPUs that train the drafter. Default: those that the target leaves.", least=0
    )
    precision: Literal["fp32", "bf16", "fp8"] | None = _key(
        None, "Precision of the drafter's products. Default: bf16 on a GPU, fp32 on a CPU."
    )
    attention: Literal["auto", "hopper", "triton", "xla"] = _key(
        "auto", "The kernels' back end; auto takes the fastest that applies."
    )
    remat: bool = _key(False, "Recompute each layer in the backward pass, to save memory.")
    seed: int = _key(0, "Seeds weights, packs and anchors.", fixed=True, least=0, most=2**32 - 1)
    log_every: int = _key(10, "Steps between log lines.", least=1)
    eval_every: int = _key(1000, "Steps between evaluations, beside the first and last.", least=1)
    tree_budgets: list[int] | None = _key(
        None, "Also evaluate draft trees of these many nodes.", least=1, most=4096
    )
    save_every: int = _key(1000, "Steps between checkpoints, beside the last.", least=1)
    keep_checkpoints: int = _key(3, "Newest checkpoints to keep, beside the best.", least=1)
    stall_seconds: float = _key(
        1800.0, "End the run if no step finishes for this long; 0 never does.", least=0, most=1e6
    )
    profile: bool = _key(False, "Write a JAX profiler trace of three steps to OUT/profile.")


@dataclasses.dataclass(frozen=True)
class WandbConfig:
    project: str | None = _key(None, "The project. Default: dflash-jax.")
    run_name: str | None = _key(None, "The run's name.")
    mode: Literal["online", "offline", "disabled"] | None = _key(
        None,
        "How wandb is used. Default: disabled without a project or name, else wandb's own.",
    )


@dataclasses.dataclass(frozen=True)
class GenerateConfig:
    server: str | None = _key(
        None, "An OpenAI-compatible server, such as http://localhost:8000/v1. Default: in process."
    )
    key_variable: str = _key("OPENAI_API_KEY", "The environment variable with the server's key.")
    temperature: float = _key(
        0.0, "The target's sampling temperature; 0 is greedy.", least=0, most=100
    )
    max_new_tokens: int = _key(2048, "Longest answer.", least=1)
    concurrency: int = _key(64, "Chats that are answered at once.", least=1, most=4096)
    retries: int = _key(
        8, "Further tries of a request, each after a longer wait.", least=0, most=100
    )
    timeout: float = _key(600.0, "Seconds to wait for one answer.", above=0, most=1e6)


@dataclasses.dataclass(frozen=True)
class Config:
    target: TargetConfig
    data: DataConfig
    drafter: DrafterConfig
    loss: LossConfig
    optim: OptimConfig
    train: TrainConfig
    wandb: WandbConfig
    generate: GenerateConfig
    out: str = _key("", "The run folder.")
