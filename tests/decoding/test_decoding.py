"""The decoder's answers against transformers' own, for each prompt alone."""

import numpy as np
import pytest
import scipy.stats
import torch

from dflash_jax.config.sampler import Sampler
from dflash_jax.decoding import Sampling, answer, passes, reference, steps, stock
from dflash_jax.decoding.choice import choose_decoder
from dflash_jax.decoding.continuous import Capacity, ContinuousDecoder
from dflash_jax.decoding.interface import Demand, Request
from dflash_jax.decoding.layout import PADDING, PAGE, Layout, Paged
from dflash_jax.decoding.stock import StockDecoder
from dflash_jax.errors import UserError
from dflash_jax.target.fp8.reference import FP8
from dflash_jax.target.verify.rounding import relative_errors
from tests.features.test_extractors import FAMILIES, load
from tests.tiny_models import END, HYBRID, SLIDING, save_target

KINDS = {kind: changes for kind, (changes, _) in FAMILIES.items()} | {
    "gemma2": SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "qwen3_5": HYBRID,  # inside a vision model
}
devices = pytest.mark.parametrize("gpus", [[], pytest.param([0], marks=pytest.mark.gpu)], ids=str)


def requests(count=7, longest=70, **options):
    random = np.random.default_rng(0)
    lengths = [1, *random.integers(2, longest, count - 1)]
    return [
        Request(
            random.integers(3, 259, length).tolist(),
            int(random.integers(1, 45)),
            frozenset({END, 7}),
            seed=number,
            **options,
        )
        for number, length in enumerate(lengths)
    ]


def answered(decoder, asked):
    for request in asked:
        decoder.add(request)
    while decoder.busy:
        decoder.launch()
        decoder.collect()
    return [request.answer for request in asked]


def alone(target, request):
    ids = torch.tensor([request.prompt], device=target.device)
    whole = target.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=request.limit,
        eos_token_id=sorted(request.stops),
        pad_token_id=END,
    )
    return whole[0, len(request.prompt) :].tolist()


@devices
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_answers_are_those_of_each_prompt_alone(tmp_path, monkeypatch, gpus, kind):
    monkeypatch.setattr(steps, "_PREFILL_TOKENS", 48)  # so that prompts span passes
    target, asked = load(save_target(tmp_path, kind, **KINDS[kind]), gpus), requests()
    decoder = choose_decoder(target, Demand(128, rows=3))
    assert type(decoder) is ContinuousDecoder, decoder.description
    assert answered(decoder, asked) == [alone(target, request) for request in asked]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "qwen3_5_text"])
def test_in_bf16_every_kind_passes_the_check_and_runs_in_graphs(tmp_path, kind):
    target = load(save_target(tmp_path, kind, **KINDS[kind], initializer_range=0.05), [0], "bf16")
    decoder = choose_decoder(target, Demand(128))
    assert decoder.description.endswith("in CUDA graphs"), decoder.description
    first, again = (answered(decoder, requests(300, sampler=Sampler(1.0))) for _ in range(2))
    assert first == again and all(first)


@devices
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_rows_that_lose_their_pages_go_on_where_they_were(tmp_path, monkeypatch, gpus, kind):
    target, asked = load(save_target(tmp_path, kind, **KINDS[kind]), gpus), requests(9, 30)
    decoder = ContinuousDecoder(target, passes.CacheShape.of(target), Capacity(4, 6), 128)
    prefilled, prefill = [], decoder.steps.prefill
    monkeypatch.setattr(decoder.steps, "prefill", lambda new: (prefilled.extend(new), prefill(new)))
    for request in asked:
        request.limit, request.stops = request.limit + 50, frozenset({264})
    assert answered(decoder, asked) == [alone(target, request) for request in asked]
    assert len(prefilled) > len(asked)
    with pytest.raises(UserError, match="holds 160 tokens"):
        answered(decoder, [Request([5] * 170, 9, frozenset())])


@devices
@pytest.mark.parametrize("taps", [(0, 2), (1, 4)], ids=str)
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_a_request_ends_with_the_models_own_features_even_if_it_lost_its_pages(
    tmp_path, gpus, kind, taps
):
    target = load(save_target(tmp_path, kind, **KINDS[kind]), gpus)
    decoder = ContinuousDecoder(
        target, passes.CacheShape.of(target, taps=taps), Capacity(4, 6), 128
    )
    if gpus:
        decoder.steps.use_graphs()
    for request in (asked := requests(9, 30, wants_features=True)):
        request.limit += 40
        decoder.add(request)
    found = {}
    decoder.launch()
    while decoder.busy:
        ended = decoder.collect()
        decoder.launch()  # which must leave their pages alone
        found |= {request: request.take_features(0) for request in ended}
    for request in asked:
        ids = torch.tensor([request.prompt + request.answer], device=target.device)
        states = target.model(ids, output_hidden_states=True).hidden_states
        own = torch.cat([states[min(tap + 1, 4)][0] for tap in taps], -1)
        assert relative_errors(found[request][:-1], own[:-1]).max() < 2e-3 and len(own) == len(
            found[request]
        )


@devices
@pytest.mark.parametrize("seed", range(3))
def test_prompts_that_start_alike_share_that_start_and_get_their_own_answers(tiny, gpus, seed):
    target, dice = load(tiny / "model", gpus), np.random.default_rng(seed)
    sampler, starts = Sampler(repetition_penalty=1.3), dice.integers(3, 259, (2, 3 * PAGE)).tolist()
    for request in (asked := requests(12, 20, sampler=sampler)):
        request.prompt = starts[dice.integers(2)] + request.prompt
    decoder = ContinuousDecoder(
        target, passes.CacheShape.of(target), Capacity(4, 12 + 3 * seed), 256, sampler
    )
    prefilled, prefill = [], decoder.steps.prefill
    decoder.steps.prefill = lambda new: (prefilled.extend(new), prefill(new))
    target.model.generation_config.repetition_penalty = 1.3
    assert answered(decoder, asked) == [alone(target, request) for request in asked]
    assert sum(prompt.cached < 3 * PAGE for prompt in prefilled) <= 4


@devices
def test_a_sampled_answer_depends_on_its_seed_and_not_on_the_batch(tiny, gpus):
    target = load(tiny / "model", gpus)
    one, many = (
        answered(choose_decoder(target, Demand(128, rows)), requests(sampler=Sampler(1.0)))
        for rows in (1, 5)
    )
    assert one == many != answered(choose_decoder(target, Demand(128)), requests())
    first, again, other = (
        answer(target, [[5, 6]] * 2, Sampling(12, 64, Sampler(1.0), seed)) for seed in (0, 0, 1)
    )
    assert first == again != other and first[0] != first[1]


@devices
def test_draws_follow_the_softmax_at_their_temperature(gpus):
    device, count = torch.device("cuda" if gpus else "cpu"), 200_000 if gpus else 4000
    logits = torch.full((2100,), -30.0, device=device)  # more than one block of the kernel
    likely = torch.tensor([0, 3, 900, 2047, 2048, 2099], device=device)
    logits[likely] = torch.tensor([0.0, 1, -1, 0.5, -2, 0.2], device=device)
    numbers = torch.arange(count, device=device)
    drawn = passes.operations(device).sample(
        logits.expand(count, -1),
        torch.full((count,), 0.7, device=device),
        numbers // 50,
        numbers % 50,
    )
    counts = drawn.bincount(minlength=2100)[likely].cpu().numpy()
    expected = count * (logits[likely].double() / 0.7).softmax(0).cpu().numpy()
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-3


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("stride", [1, 8])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (32, 8, 128), (24, 4, 256)])
def test_attention_over_pages_at_real_shapes(gpus, dtype, stride, heads, kv_heads, size):
    """Each token's values have a scale of their own, from below fp8's range to above it."""
    torch.manual_seed(0)
    device, length = torch.device("cuda" if gpus else "cpu"), 7 * PAGE
    q, k, v = (torch.randn(2, length, n, size).bfloat16() for n in (heads, kv_heads, kv_heads))
    v *= torch.tensor([2**-9, 2**9])[:, None, None, None] * 2 ** torch.rand(length, 1, 1)
    table, every = torch.randperm(14).view(2, 7), torch.arange(length)
    places = table[:, every // PAGE] * PAGE + every % PAGE

    def paged():
        peaks = torch.zeros(14, kv_heads, PAGE, device=device) if dtype == FP8 else None
        return Paged(torch.zeros(14, kv_heads, PAGE, size, dtype=dtype, device=device), peaks)

    run, cache = passes.operations(device), (paged(), paged())
    run.store(*(x.flatten(0, 1).to(device) for x in (k, v)), *cache, places.flatten().to(device))
    positions = torch.tensor([*range(200, 221), *[PADDING] * 3, *range(8)])
    slots, is_real = (torch.arange(32) >= 24).long(), positions != PADDING
    counts = is_real.long() if stride == 1 else torch.tensor([21, *[0] * 23, 8, *[0] * 7])
    layout = Layout(*(x.to(device) for x in (positions, slots, counts, table)), stride)
    options = passes.AttentionOptions(size**-0.5, 150, None, None)
    ours = run.attend(q[slots, positions].to(device), *cache, layout, options).cpu()

    behind = every[:, None] - every
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)),
        (behind >= 0) & (behind < 150),
        enable_gqa=True,
    ).transpose(1, 2)[slots, positions]
    errors = relative_errors(ours.flatten(1), dense.flatten(1))[is_real]
    assert errors.max() < (0.05 if dtype == FP8 else 0.01)
    assert not ours[~is_real].any()


@devices
def test_a_cache_in_fp8_holds_more_and_gives_way_if_it_changes_the_logits(tmp_path, gpus):
    folder = save_target(tmp_path, "qwen2", head_dim=64, initializer_range=0.05)
    target, demand = load(folder, gpus, "bf16"), Demand(64, 4, cache_in_fp8=True)
    target.use_fp8()
    sizes = [passes.CacheShape.of(target, x).bytes_by_device(True).total() for x in (True, False)]
    assert sizes == [4 * 2 * 2 * (64 + 4), 4 * 2 * 2 * 64 * 2]
    assert "tokens in fp8" in choose_decoder(target, demand).description

    exact = load(folder, gpus)  # in float32, whose bound no cache in fp8 meets
    decoder, asked = choose_decoder(exact, demand), requests(3, 20)
    assert "Its cache is not in fp8, since its logits would differ" in decoder.description
    assert answered(decoder, asked) == [alone(exact, request) for request in asked]


@pytest.mark.parametrize("operation", ["attend", "convolve", "recur"])
def test_the_check_notices_a_decoder_that_forgets(tmp_path, monkeypatch, operation):
    target, right = (
        load(save_target(tmp_path, "qwen3_5_text", **HYBRID)),
        getattr(reference, operation),
    )

    def forgetful(*arguments):
        [layout] = [value for value in arguments if isinstance(value, Layout)]
        wrong = layout._replace(slots=layout.slots * 0) if layout.stride == 1 else layout
        return right(*(wrong if value is layout else value for value in arguments))

    monkeypatch.setattr(reference, operation, forgetful)
    assert "its logits would differ" in choose_decoder(target, Demand(128)).description


def test_any_other_target_takes_transformers_way_and_says_why(tmp_path):
    kinds = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    target, asked = load(save_target(tmp_path, "lfm2", **kinds)), requests(4)
    decoder = choose_decoder(target, Demand(128))
    assert type(decoder) is StockDecoder and "layers of type conv" in decoder.description
    assert answered(decoder, asked) == [alone(target, request) for request in asked]


def test_the_stock_decoders_batch_fits_in_the_free_memory(tiny, monkeypatch):
    token_bytes = 4 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their size, float32
    monkeypatch.setattr(stock, "free_bytes", lambda *_: 2 * 3 * 10 * token_bytes)
    decoder = StockDecoder(load(tiny / "model"), Demand(64))
    for n in range(8):
        decoder.add(Request([n + 1] * 6, 4, frozenset()))
    assert len(decoder.collect()) == 3


def test_progress_moves_before_any_answer_has_ended(tiny):
    moves = []
    answers = answer(load(tiny / "model"), [[5, 6], [7]], Sampling(6, 64), moves.append)
    assert 0 < moves[0] < 1 and sum(moves) == pytest.approx(len(answers))
