import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dflash_jax.data.packs import make_pack
from dflash_jax.errors import UserError
from dflash_jax.features import extractors as extractors
from dflash_jax.features.choice import choose_extractor
from dflash_jax.target.info import read_target
from dflash_jax.target.load import Target
from dflash_jax.target.packing.attention import TiledDocuments
from tests.numeric import assert_close
from tests.tiny_models import EXPERTS, GEMMA4, HYBRID, SLIDING, save_target

FAMILIES = {
    "qwen3": ({}, extractors.Packed),
    "llama": ({"tie_word_embeddings": True}, extractors.Packed),
    "qwen2": ({"use_sliding_window": True, **SLIDING}, extractors.Packed),
    "mistral": ({"sliding_window": 30}, extractors.Packed),
    "phi3": ({"head_dim": 8}, extractors.Packed),
    "qwen3_moe": ({"num_experts": 4, "moe_intermediate_size": 16, **EXPERTS}, extractors.Packed),
    "gemma3_text": ({"final_logit_softcapping": 3.0, **SLIDING}, extractors.Packed),
    "gpt_oss": ({"num_local_experts": 4, **EXPERTS, **SLIDING}, extractors.Packed),
    "gemma4_text": (GEMMA4, extractors.Packed),
    "qwen3_5_text": (HYBRID, extractors.Packed),
    "qwen3_next": (HYBRID | {"mlp_only_layers": [0, 1, 2, 3]}, extractors.Packed),
}
LENGTHS = [150, 1, 40, 38, 71]


def load(folder, gpus=(), dtype="fp32"):
    return Target.load(read_target(str(folder), False), gpus, dtype)


def pack(seed=0):
    positions = np.concatenate([np.arange(n) for n in LENGTHS])
    return np.random.default_rng(seed).integers(259, size=len(positions)), positions


@torch.no_grad()
def one_by_one(target, tokens, which=(1, 3)):
    rows = []
    for document in torch.tensor(tokens, device=target.device).split(LENGTHS):
        states = target.model(document[None], output_hidden_states=True).hidden_states
        rows.append(torch.cat([states[n][0] for n in which], -1))
    return torch.cat(rows).float().cpu()


@pytest.mark.parametrize("kind", FAMILIES)
def test_packed_documents_get_the_features_they_have_alone(tmp_path, kind):
    changes, expected = FAMILIES[kind]
    target = load(save_target(tmp_path, kind, **changes))
    extractor = choose_extractor(target, (0, 2, 4), 300, None)
    assert type(extractor) is expected
    assert_close(extractor(*pack()), one_by_one(target, pack()[0], (1, 3, 4)), 1e-4)
    first = choose_extractor(target, (0,), 300, None)(*pack())
    assert torch.equal(first, extractor(*pack())[:, : first.shape[1]])


def test_a_cpu_spends_no_work_on_padding(tiny):
    target, (tokens, _), lengths = load(tiny / "model"), pack(), []
    expected, extractor = one_by_one(target, tokens), extractors.Packed(target, (0, 2))
    target.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    documents = [(ids, ids > 0) for ids in np.split(tokens, np.cumsum(LENGTHS)[:-1])]
    features = extractor.features(make_pack(documents, 512))
    assert_close(features[:300], expected, 1e-4)
    assert lengths == [300] and len(features) == 512 and not features[300:].any()
    assert extractor.features(make_pack([], 512)).shape == features.shape


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "qwen2"])
def test_eager_documents_in_bf16_get_their_own_features_on_a_gpu(tmp_path, kind):
    target = load(save_target(tmp_path, kind, **FAMILIES[kind][0]), [0], "bf16")
    extractor = choose_extractor(target, (0, 2), 300, False)
    assert type(extractor) is extractors.Packed
    assert_close(extractor(*pack()).float().cpu(), one_by_one(target, pack()[0]), 0.02)


def test_a_deep_hybrid_in_bf16_is_packed_and_as_close_to_float32_as_its_own_code(
    tmp_path, monkeypatch
):
    deep = {"num_hidden_layers": 48, "layer_types": HYBRID["layer_types"] * 12}
    save_target(tmp_path, "qwen3_5_text", **HYBRID | deep, initializer_range=0.05)
    target, exact = load(tmp_path, dtype="bf16"), one_by_one(load(tmp_path), pack()[0], (2, 46))
    extractor = choose_extractor(target, (1, 45), 300, None)
    ours, own = extractor(*pack()), one_by_one(target, pack()[0], (2, 46))
    assert type(extractor) is extractors.Packed
    assert (ours - exact).norm() < 1.2 * (own - exact).norm()
    monkeypatch.setattr("dflash_jax.target.packing.delta._FORGET", 0.0)  # so that the state leaks
    assert type(choose_extractor(target, (1, 45), 300, None)) is extractors.Bucketed


def test_tap_i_is_the_stream_after_layer_i_and_nothing_later_runs(tiny):
    target = load(tiny / "model")
    target.embedding.zero_()
    for layer in target.layers:
        layer.forward = lambda hidden, *_, **__: hidden + 1
    target.layers[3].forward = target.model.lm_head.forward = None
    features = extractors.Packed(target, (0, 2))(*pack())
    assert (features[:, :32] == 1).all() and (features[:, 32:] == 3).all()


def test_a_leak_that_the_config_does_not_show_is_found(tiny):
    target = load(tiny / "model")
    target.layers[1].mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    assert type(choose_extractor(target, (0, 2), 300, None)) is extractors.Bucketed


def test_in_bf16_a_leak_as_small_as_rounding_is_found(tiny):
    target = load(tiny / "model", dtype="bf16")
    assert type(choose_extractor(target, (0, 2), 300, None)) is extractors.Packed
    # Each token gets a fiftieth of the one before it, which changes the features by under 2%.
    target.layers[1].mlp.register_forward_hook(
        lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1)) / 50
    )
    tokens, _ = pack()
    assert_close(
        extractors.Packed(target, (0, 2))(*pack()).float(), one_by_one(target, tokens), 0.02
    )
    assert type(choose_extractor(target, (0, 2), 300, None)) is extractors.Bucketed


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text", "gpt_oss"])
def test_a_deep_target_in_bf16_passes_the_leak_check_in_a_cuda_graph(tmp_path, kind):
    deep = {"num_hidden_layers": 48, "hidden_size": 512, "intermediate_size": 1024, "head_dim": 64}
    if kind != "qwen3":
        own = FAMILIES[kind][0]
        deep |= own | {"layer_types": own["layer_types"] * 12}
    target = load(save_target(tmp_path, kind, **deep, initializer_range=0.02), [0], "bf16")
    whole, first = (choose_extractor(target, taps, 512, True) for taps in [(1, 45), (1,)])
    assert type(whole) is type(first) is extractors.Graphed
    ids = np.arange(512) % 259, np.arange(512) % 200
    assert_close(first(*ids).float().cpu(), whole(*ids)[:, :512].float().cpu(), 0.02)


@pytest.mark.gpu
def test_a_hybrid_in_fp8_compiles_and_is_then_as_close_to_bf16_as_eagerly(tmp_path):
    """Its matrices have the gain of the 27B shape's."""
    wide = {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64}
    wide |= {"layer_types": HYBRID["layer_types"] * 2, "initializer_range": 0.063}
    target = load(save_target(tmp_path, "qwen3_5_text", **HYBRID | wide), [0], "bf16")
    exact = one_by_one(target, pack()[0], (1, 7))
    target.use_fp8()
    eager, compiled = (
        (choose_extractor(target, (0, 6), 300, x)(*pack()).cpu() - exact).norm()
        for x in (False, True)
    )
    assert compiled < 1.1 * eager < 0.5 * exact.norm()


def test_no_kernel_is_fetched_from_the_hub(tiny):
    assert not load(tiny / "model").model.use_kernels


def test_a_head_that_is_more_than_a_matrix_is_refused(tiny):
    target = load(tiny / "model")
    target.model.lm_head.bias = torch.nn.Parameter(torch.randn(264))
    with pytest.raises(UserError, match="The head of"):
        choose_extractor(target, (0, 2), 300, None)


@pytest.mark.parametrize("window", [None, 30, 200])
def test_the_tiles_of_flex_attention_cover_exactly_the_mask(window):
    positions = torch.cat([torch.arange(n) for n in [700, 1, 40, 300]])
    tiles = TiledDocuments(positions, [window]).masks[window]
    query, key = torch.arange(1041)[:, None], torch.arange(1041)
    mask = (key <= query) & (query - key <= positions[:, None]) & (query - key < (window or 2000))
    assert torch.equal(tiles.mask_mod(0, 0, query, key), mask)
    for n, rows in enumerate(mask.split(128)):
        whole = tiles.full_kv_indices[0, 0, n, : tiles.full_kv_num_blocks[0, 0, n]].tolist()
        partial = tiles.kv_indices[0, 0, n, : tiles.kv_num_blocks[0, 0, n]].tolist()
        blocks = rows.split(128, dim=1)
        assert sorted(whole + partial) == [i for i, block in enumerate(blocks) if block.any()]
        assert all(blocks[i].all() for i in whole)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text", "gpt_oss", "gemma4_text"])
def test_the_layers_trace_whole_even_after_a_stock_forward_pass(tmp_path, monkeypatch, kind):
    # torch compiles experts in bf16 alone.
    dtype, bound = ("bf16", 0.1) if kind == "gpt_oss" else ("fp32", 1e-4)
    target = load(save_target(tmp_path, kind, **FAMILIES[kind][0]), dtype=dtype)
    tokens, positions = map(torch.tensor, pack())
    expected = one_by_one(target, pack()[0])
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    inputs = {"position_ids": positions[None], "documents": TiledDocuments(positions, [None, 30])}
    with target.packing(), extractors._compiled(target):
        assert_close(target.tap((0, 2), tokens[None], **inputs)[0].float(), expected, bound)
    assert torch.equal(one_by_one(target, pack()[0]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text", "gemma4_text"])
def test_compiled_code_is_entered_from_one_thread_and_keeps_its_weights(
    tmp_path, monkeypatch, kind
):
    threads, compile_ = set(), torch.compile

    def watching(function, **options):
        compiled = compile_(function, **options)
        return lambda *a, **k: (threads.add(threading.get_ident()), compiled(*a, **k))[1]

    monkeypatch.setattr(torch, "compile", watching)
    target = load(save_target(tmp_path, kind, **FAMILIES[kind][0]), [0])
    extractor = choose_extractor(target, (0, 2), 300, True)
    expected = [one_by_one(target, pack(seed)[0]) for seed in range(3)]
    weights = [weakref.ref(weight) for weight in target.layers.parameters()]
    del target
    gc.collect()
    assert all(weight() is not None for weight in weights)  # the graph reads their memory
    with ThreadPoolExecutor(1) as feed:
        found = list(feed.map(lambda seed: extractor(*pack(seed)).cpu(), range(3)))
    assert threads == {threading.get_ident()}
    assert_close(found, expected, 1e-3)


def test_each_kind_of_layer_is_compiled_once_for_all_replicas(tmp_path, monkeypatch):
    deep = {"num_hidden_layers": 8, "layer_types": HYBRID["layer_types"] * 2}
    save_target(tmp_path, "qwen3_5_text", **HYBRID | deep)
    tokens, positions = map(torch.tensor, pack())
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting))
    for target in load(tmp_path), load(tmp_path):
        documents = TiledDocuments(positions, [None])
        with target.packing(), extractors._compiled(target):
            target.tap((7,), tokens[None], position_ids=positions[None], documents=documents)
    assert len(graphs) == 2
