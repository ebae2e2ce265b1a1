"""Every setting of a run, with its type, default and meaning. None means derived."""

import dataclasses
from typing import Any, Literal


def _key(default: Any, meaning: str, *, fixed: bool = False, **bounds: float) -> Any:
    """`fixed` keys cannot change on resume. Bounds are `least`, `above` and `most`."""
    metadata = {"meaning": meaning, "fixed": fixed, **bounds}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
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
    path: str = _key("", "The chats to train on.")
    eval_path: str | None = _key(None, "Chats or prompts to evaluate on. Default: held-out chats.")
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
    kind: Literal["dflash"] = _key("dflash", "The drafter's architecture.", fixed=True)
    layers: int | None = _key(None, "Depth. Default: 5.", fixed=True, least=1, most=64)
    block_size: int | None = _key(
        None, "Slots in a block, the anchor's included. Default: 16.", fixed=True, least=2, most=256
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
    init_from: str | None = _key(
        None, "A drafter to start from: a run, checkpoint, export or hub id.", fixed=True
    )


@dataclasses.dataclass(frozen=True)
class LossConfig:
    terms: dict[Literal["ce"], float] = _key({"ce": 1.0}, "Weight of each loss term.", above=0)
    weighting: Literal["decay"] = _key("decay", "How the slots of a block are weighted.")
    gamma: float | None = _key(
        None, "Slot k weighs exp(-(k-1)/gamma). Default: 4, 5, 7 for blocks of 8, 10, 16.", above=0
    )


@dataclasses.dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw"] = _key("adamw", "The optimizer.", fixed=True)
    lr: float = _key(6e-4, "Peak learning rate.", above=0)
    schedule: Literal["cosine"] = _key("cosine", "How the rate falls after the warm-up.")
    warmup: float = _key(0.04, "Share of the steps over which the rate rises.", least=0, most=1)
    weight_decay: float = _key(0.0, "Decoupled weight decay, on matrices only.", least=0)
    clip: float = _key(1.0, "Largest gradient norm; 0 turns clipping off.", least=0)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    steps: int | None = _key(None, "Optimizer steps. Default: enough for the epochs.", least=0)
    epochs: float | None = _key(None, "Passes over the data. Default: 6.", above=0, most=1e6)
    anchors: int = _key(512, "Blocks drafted in each pack.", fixed=True, least=1, most=2**20)
    packs_per_step: int | None = _key(
        None, "Packs in a step, over all devices. Default: one per device.", fixed=True, least=1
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
        None, "Default: disabled without a project or name; else wandb's own setting."
    )


@dataclasses.dataclass(frozen=True)
class Config:
    target: TargetConfig
    data: DataConfig
    drafter: DrafterConfig
    loss: LossConfig
    optim: OptimConfig
    train: TrainConfig
    wandb: WandbConfig
    out: str = _key("", "The run folder.")
