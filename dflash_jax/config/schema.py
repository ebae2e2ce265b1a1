"""Every setting of a run, with its type, default and meaning. None means that it is derived."""

from typing import Annotated, Any, Literal

import pydantic

from dflash_jax.config.values import (
    Addresses,
    Choice,
    Columns,
    Count,
    Index,
    Items,
    Number,
    Paths,
    Positive,
    Share,
    Switch,
    SwitchOrFolder,
    Text,
    Unset,
    VariableName,
    Variables,
    Weighted,
    Where,
)

Term = Literal["ce", "kl", "reverse_kl", "js", "tv", "nla", "lk"]
NO_TEMPLATE = "none"
KEY_VARIABLE = "DFLASH_API_KEY"
TO_BE_GIVEN = "???"  # the drafter.init_from of a recipe that cannot do without one


def _key(default: Any, meaning: str, *, fixed: bool = False) -> Any:
    """A `fixed` key cannot change on resume."""
    return pydantic.Field(default, description=meaning, frozen=fixed)


class _Section(pydantic.BaseModel, frozen=True, extra="forbid", defer_build=True):
    pass


class TargetConfig(_Section, frozen=True):
    model: Text = _key("", "Folder or hub id of the model to speed up, or of a PEFT adapter.")
    base: Unset[Text] = _key(None, "An adapter's base model. Default: the one that it names.")
    chat_template: Unset[Text] = _key(
        None, "A template file, or none for a base model. Default: the model's own."
    )
    gpus: Unset[Items[Index]] = _key(
        None, "GPUs that run copies of the target. Default: the fastest split."
    )
    gpus_per_replica: Unset[Count] = _key(
        None, "GPUs that one copy is spread over. Default: as few as hold it."
    )
    dtype: Unset[Choice[Literal["fp32", "bf16"]]] = _key(
        None, "The target's precision. Default: bf16 on a GPU, fp32 on a CPU."
    )
    precision: Unset[Choice[Literal["fp8"]]] = _key(
        None, "fp8 runs the products of its layers in fp8. Default: target.dtype; see best."
    )
    vision: Unset[Switch] = _key(
        None, "Load the target's image tower. Default: if the data has images.", fixed=True
    )
    trust_remote_code: Switch = _key(False, "Run Python code that comes with the model.")
    compile: Unset[Switch] = _key(
        None, "Run the target as compiled layers in a CUDA graph. Default: where that pays."
    )
    servers: Unset[Addresses] = _key(
        None, "vLLM servers that supply the features. Default: the target runs in this process."
    )
    packs_ahead: Annotated[int, Number(1, 256)] = _key(
        4, "Packs that are under way at once, for each of target.servers."
    )


class DataConfig(_Section, frozen=True):
    path: Paths = _key(
        "",
        "Rows to train on: files, folders, globs or hub ids. Default: the target's own chats.",
    )
    answers: Unset[Choice[Literal["keep", "target"]]] = _key(
        None,
        "Whether the target writes the answers first. Default: target if the data has none.",
        fixed=True,
    )
    weights: Unset[Items[Positive]] = _key(
        None, "Each source's share of an epoch's tokens. Default: every row once.", fixed=True
    )
    max_rows: Unset[Count] = _key(None, "Use a seeded sample of this many rows.", fixed=True)
    eval_path: Unset[Paths] = _key(
        None, "Chats or prompts to evaluate on. Default: held-out chats."
    )
    max_length: Unset[Annotated[int, Number(4)]] = _key(
        None,
        "Longer chats are cut. Default: pack_tokens, or more if the data needs it.",
        fixed=True,
    )
    pack_tokens: Unset[Annotated[int, Number(4, 2**20)]] = _key(
        None, "Tokens in a pack of chats. Default: 4096, or what the longest need.", fixed=True
    )
    thinking: Unset[Switch] = _key(
        None, "The chat template's enable_thinking. Default: the template's own.", fixed=True
    )
    template_args: Unset[Variables] = _key(
        None, "Further variables of the chat template, such as {reasoning_effort: low}.", fixed=True
    )
    columns: Unset[Columns] = _key(
        None,
        "Names columns that are not detected, such as {prompt: q} or {messages: call.turns}.",
        fixed=True,
    )
    where: Unset[Where] = _key(
        None, "Keep the rows that have these values, such as {model: support-v2}.", fixed=True
    )
    image_root: Unset[Text] = _key(
        None, "The folder that image paths may lie in. Default: that of the data's file."
    )
    fetch_images: Switch = _key(False, "Download images that rows name by a web address.")
    eval_prompts: Unset[Index] = _key(
        None,
        "Prompts to evaluate on; 0 turns evaluation off. Default: 64, at most a tenth of the data.",
        fixed=True,
    )
    eval_tokens: Annotated[int, Number(2)] = _key(256, "Longest answer in evaluation.", fixed=True)
    max_skipped: Share = _key(
        0.1, "Stop if more than this share of rows, and more than 10, is unusable."
    )
    feature_cache: SwitchOrFolder = _key(
        False, "Keep the target's features on disk: true for the run folder, or a folder to share."
    )
    features_in_memory: Switch = _key(
        True, "Keep features in the GPUs' spare memory, and in up to 40% of the host's."
    )
    reuse: Unset[Annotated[float, Number(1, 1000)]] = _key(
        None,
        "Uses of a pack before it leaves the window; 1 is plain epochs. Default: up to 6.",
        fixed=True,
    )
    reuse_window: Unset[Count] = _key(
        None, "Packs that are in use at a time. Default: as many as memory holds.", fixed=True
    )


class DrafterConfig(_Section, frozen=True):
    kind: Unset[Choice[Literal["dflash", "dflash2", "dspark", "lilicorr"]]] = _key(
        None, "The drafter's architecture. Default: dflash.", fixed=True
    )
    layers: Unset[Annotated[int, Number(1, 64)]] = _key(
        None, "Depth. Default: 3 to 5, by the budget.", fixed=True
    )
    block_size: Unset[Annotated[int, Number(2, 256)]] = _key(
        None, "Slots in a block, with the anchor. Default: 8 or 16; 7 for dspark.", fixed=True
    )
    target_layers: Unset[Items[Annotated[int, Number()]]] = _key(
        None, "Zero-based target layers to read. Default: one per drafter layer.", fixed=True
    )
    layer_types: Unset[Items[Choice[Literal["full", "sliding"]]]] = _key(
        None, "Each layer's attention. Default: sliding with a window, else full.", fixed=True
    )
    window: Unset[Count] = _key(
        None, "Tokens that a sliding layer sees. Default: from the target.", fixed=True
    )
    causal: Unset[Switch] = _key(
        None, "Hide a block's later slots. Default: in sliding layers only.", fixed=True
    )
    mask_token_id: Unset[Annotated[int, Number()]] = _key(
        None, "Fills undrafted slots. Default: a spare row or unused special token.", fixed=True
    )
    heads: Unset[Count] = _key(None, "Query heads. Default: by target and budget.", fixed=True)
    kv_heads: Unset[Count] = _key(
        None, "Key and value heads. Default: by target and budget.", fixed=True
    )
    head_dim: Unset[Annotated[int, Number(2)]] = _key(
        None, "Head size. Default: from the target.", fixed=True
    )
    intermediate_size: Unset[Count] = _key(
        None, "MLP width. Default: by target and budget.", fixed=True
    )
    rope_theta: Unset[Positive] = _key(None, "RoPE base. Default: from the target.", fixed=True)
    vocabulary: Unset[Annotated[int, Number(2)]] = _key(
        None,
        "Draft only this many of the data's commonest tokens. Not for SGLang.",
        fixed=True,
    )
    init_from: Unset[Text] = _key(
        None, "A drafter to start from: a run, checkpoint, export or hub id.", fixed=True
    )


class LossConfig(_Section, frozen=True):
    terms: Unset[Weighted[Choice[Term]]] = _key(
        None, "Weight of each loss term. Default: ce; dspark has its own."
    )
    labels: Choice[Literal["data", "target"]] = _key(
        "data", "The labels of ce: the data's tokens, or the target's top ones."
    )
    weighting: Unset[Choice[Literal["decay", "dpace"]]] = _key(
        None, "How a block's slots are weighted. Default: dpace; decay with a gamma or dspark."
    )
    gamma: Unset[Positive] = _key(
        None, "Decay gives slot k exp(-(k-1)/gamma). Default: 4, 5, 7 for blocks of 8, 10, 16."
    )
    vocabulary: Choice[Literal["all", "seen", "sampled"]] = _key(
        "seen", "The loss's softmax runs over all tokens, those in the data, or a sample."
    )


class OptimConfig(_Section, frozen=True):
    name: Choice[Literal["adamw", "muon"]] = _key("muon", "The optimizer.", fixed=True)
    lr: Unset[Positive] = _key(
        None, "Peak learning rate. Default: 0.0006 for adamw, 0.068/sqrt(hidden size) for muon."
    )
    lr_factor: Positive = _key(1.0, "A factor on that default. It has no effect with optim.lr.")
    schedule: Choice[Literal["cosine", "linear", "wsd"]] = _key(
        "linear", "How the rate falls after the warm-up; wsd holds it until the last fifth."
    )
    warmup: Share = _key(0.04, "Share of the steps over which the rate rises.")
    weight_decay: Annotated[float, Number(0)] = _key(
        0.0, "Decoupled weight decay, on matrices only. Default: 0.1 to 0.5, by the budget."
    )
    clip: Annotated[float, Number(0)] = _key(1.0, "Largest gradient norm; 0 turns clipping off.")


class TrainConfig(_Section, frozen=True):
    best: Switch = _key(
        False, "Settings that are not given are the best that we know for the target.", fixed=True
    )
    follow_budget: Switch = _key(
        True, "Size, block, step and decay suit the data and the time, with a window.", fixed=True
    )
    drills: Switch = _key(
        False,
        "Teach a new drafter to copy first. Default: for dflash and dflash2, by the budget.",
        fixed=True,
    )
    steps: Unset[Index] = _key(None, "Optimizer steps. Default: enough for the epochs.")
    epochs: Unset[Annotated[float, Number(above=0, most=1e6)]] = _key(
        None, "Passes over the data. Default: 6."
    )
    minutes: Unset[Annotated[float, Number(above=0, most=1e6)]] = _key(
        None, "The clock time of the whole command. Steps or epochs beside it are the most."
    )
    writing_share: Annotated[float, Number(0.01, 0.9)] = _key(
        0.45, "Share of train.minutes in which the target writes, if it has to."
    )
    anchors: Unset[Annotated[int, Number(1, 2**20)]] = _key(
        None,
        "Blocks drafted in each pack. Default: by its size, its answers and the block.",
        fixed=True,
    )
    packs_per_step: Unset[Count] = _key(
        None,
        "Packs in a step, over all devices. Default: one per device; more for Muon in a long run.",
        fixed=True,
    )
    gpus: Unset[Items[Index]] = _key(
        None, "GPUs that train the drafter. Default: those that the target leaves."
    )
    precision: Unset[Choice[Literal["fp32", "bf16", "fp8"]]] = _key(
        None, "Precision of the drafter's products. Default: bf16 on a GPU, fp32 on a CPU."
    )
    attention: Choice[Literal["auto", "hopper", "triton", "xla"]] = _key(
        "auto", "The kernels' back end; auto takes the fastest that applies."
    )
    remat: Switch = _key(False, "Recompute each layer in the backward pass, to save memory.")
    seed: Annotated[int, Number(0, 2**32 - 1)] = _key(
        0, "Seeds weights, packs and anchors.", fixed=True
    )
    log_every: Count = _key(10, "Steps between log lines.")
    eval_every: Count = _key(
        1000,
        "Steps between evaluations, beside the first and last. With minutes: ten minutes' worth.",
    )
    tree_budgets: Unset[Items[Annotated[int, Number(1, 4096)]]] = _key(
        None, "Also evaluate draft trees of these many nodes."
    )
    save_every: Count = _key(
        1000, "Steps between checkpoints, beside the last. With minutes: ten minutes' worth."
    )
    keep_checkpoints: Count = _key(3, "Newest checkpoints to keep, beside the best.")
    stall_seconds: Annotated[float, Number(0, 1e6)] = _key(
        1800.0, "End the run if no step finishes for this long; 0 never does."
    )
    profile: Switch = _key(False, "Write a JAX profiler trace of three steps to OUT/profile.")

    @property
    def is_open_ended(self) -> bool:
        """Whether the clock alone decides the steps."""
        return bool(self.minutes) and self.steps is None and not self.epochs


class ServingConfig(_Section, frozen=True):
    temperature: Unset[Annotated[float, Number(0, 100)]] = _key(
        None, "How the target will be sampled; 0 is greedy. Default: the model's, or 1.", fixed=True
    )
    top_p: Unset[Annotated[float, Number(above=0, most=1)]] = _key(
        None, "Keep the likeliest tokens up to this mass. Default: the model's, or 1.", fixed=True
    )
    top_k: Unset[Annotated[int, Number(-1), pydantic.AfterValidator(lambda k: max(k, 0))]] = _key(
        None, "Keep so many tokens; 0 keeps all. Default: the model's, or 0.", fixed=True
    )
    min_p: Unset[Share] = _key(
        None, "Drop tokens below this share of the top. Default: the model's, or 0.", fixed=True
    )
    repetition_penalty: Unset[Positive] = _key(
        None, "On the prompt's and the answer's tokens. Default: the model's, or 1.", fixed=True
    )
    presence_penalty: Unset[Annotated[float, Number(-2, 2)]] = _key(
        None, "On the answer's tokens, once. Default: the model's, or 0.", fixed=True
    )
    frequency_penalty: Unset[Annotated[float, Number(-2, 2)]] = _key(
        None, "On the answer's tokens, for each use. Default: the model's, or 0.", fixed=True
    )


class ReportConfig(_Section, frozen=True):
    sample: Choice[Literal["neutral", "data"]] = _key(
        "neutral", "Whether the report's answer is to a fixed question or to one of your prompts."
    )


class WandbConfig(_Section, frozen=True):
    project: Unset[Text] = _key(None, "The project. Default: dflash-jax.")
    run_name: Unset[Text] = _key(None, "The run's name.")
    mode: Unset[Choice[Literal["online", "offline", "disabled"]]] = _key(
        None, "How wandb is used. Default: disabled without a project or name, else wandb's own."
    )


class GenerateConfig(_Section, frozen=True):
    rows: Unset[Annotated[int, Number(1, 10**9)]] = _key(
        None, "Without data, the chats that the target writes. Default: as train.minutes allows."
    )
    topics: Unset[Items[Text]] = _key(
        None, "What its own prompts are about. Default: chat, code, maths and several languages."
    )
    system: Unset[Text] = _key(None, "A system prompt for the chats that it writes.")
    history: Unset[Choice[Literal["logged", "own"]]] = _key(
        None, "The earlier answers that a turn follows. Default: logged if tools gave results."
    )
    server: Unset[Addresses] = _key(
        None,
        "OpenAI-compatible servers, as in http://localhost:8000/v1. Default: target.servers.",
    )
    key_variable: VariableName = _key(
        KEY_VARIABLE, "The environment variable with the servers' key."
    )
    temperature: Annotated[float, Number(0, 100)] = _key(
        0.0, "Of the answers that the target writes; 0 is greedy."
    )
    max_new_tokens: Count = _key(2048, "Longest answer.")
    concurrency: Unset[Annotated[int, Number(1, 4096)]] = _key(
        None, "Most chats at once in each replica or server. Default: by memory; 64 for a server."
    )
    retries: Annotated[int, Number(0, 100)] = _key(
        8, "Further tries of a request, each after a longer wait."
    )
    timeout: Annotated[float, Number(above=0, most=1e6)] = _key(
        600.0, "Seconds to wait for one answer."
    )


class Config(_Section, frozen=True):
    target: TargetConfig
    data: DataConfig
    drafter: DrafterConfig
    loss: LossConfig
    optim: OptimConfig
    train: TrainConfig
    serving: ServingConfig
    report: ReportConfig
    wandb: WandbConfig
    generate: GenerateConfig
    out: Text = _key("", "The run folder.")

    @property
    def answering_servers(self) -> str | list[str] | None:
        return self.generate.server or self.target.servers
