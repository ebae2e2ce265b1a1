"""Against independent code: the paper authors' `dflash`, and SpecForge's training loss."""

import functools
import time

import dflash.model
import jax
import numpy as np
import pytest
import torch
import transformers
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
from specforge.modeling.draft.dflash import DFlashDraftModel as SpecForgeDrafter

import dflash_jax
from dflash_jax.evaluation.replay import Replay, jit_draft
from dflash_jax.formats.engine import read_export, write_export
from dflash_jax.target.answers import answer
from dflash_jax.target.extractors import Packed
from dflash_jax.target.info import read_target
from dflash_jax.target.model import Target
from dflash_jax.training import step
from tests import steps, tiny_models
from tests.numeric import assert_close, random_weights, spec_with

LAYERS = {"full": (None, None), "sliding": (6, 6), "mixed": (6, None)}


def authors_model(folder):
    model, report = dflash.model.DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@pytest.mark.parametrize(
    ("windows", "causal"),
    [*((w, None) for w in LAYERS.values()), ((3, None), False), ((6, None), True)],
)
def test_the_authors_model_gives_our_hidden_states(tmp_path, windows, causal):
    spec = spec_with(windows=windows, causal=causal, rope_theta=321.0)
    write_export(tmp_path / "export", spec, random_weights(spec), {})
    ours, theirs = dflash_jax.load_drafter(tmp_path / "export"), authors_model(tmp_path / "export")
    torch.manual_seed(0)
    for length in (1, 20):
        features, block = torch.randn(1, length, spec.feature_size), torch.randn(1, 4, 32)
        with torch.no_grad():
            expected = theirs(torch.arange(length + 4)[None], None, block, features)[0]
        hidden = ours.draft_block(features[0].numpy(), block[0].numpy())
        np.testing.assert_allclose(hidden, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("windows", LAYERS.values(), ids=LAYERS)
def test_loss_and_gradients_equal_specforges(tmp_path, windows):
    spec = spec_with(windows=windows)
    plan, weights = steps.plan_with(spec=spec, packs=2, anchors=12), random_weights(spec)
    packs = [steps.random_pack(plan, seed, lengths=[48]) for seed in (0, 1)]
    packs[0][2][20:23] = packs[1][2][:38] = False  # a gap, and too few anchors that reach the end
    anchors = torch.tensor(np.stack([step.pack_anchors(step.Batch(*p), 12) for p in packs])).long()
    assert (anchors[1, -4:] == torch.tensor([46, 48, 48, 48])).all()

    write_export(tmp_path / "export", spec, weights, {})
    config = transformers.Qwen3Config.from_pretrained(tmp_path / "export")
    config._attn_implementation = "sdpa"
    drafter = SpecForgeDrafter(config)
    drafter.load_state_dict({name: torch.tensor(w) for name, w in weights.items()})
    embedding, head = map(torch.tensor, steps.frozen_for(spec))
    lookup = torch.nn.Embedding.from_pretrained(embedding)
    peer = OnlineDFlashModel(drafter, lambda x: x @ head.T, lookup, 96, 4, "sdpa", 12, plan.gamma)
    peer._sample_anchor_positions = lambda *_: (anchors * (anchors < 48), anchors < 48)
    features, tokens, supervised = map(torch.tensor, steps.batch_of(packs)[:3])
    loss = peer(tokens.long(), features, supervised.float())[0]
    loss.backward()

    expected = loss.item(), {name: w.grad.numpy() for name, w in drafter.named_parameters()}
    assert_close(steps.gradients(plan, weights, packs), expected, 1e-4)


def test_speculative_decoding_accepts_what_our_replay_says(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(dflash.model, "_cuda_time", time.perf_counter)
    target = Target.load(read_target(str(tiny / "model"), False), [], "fp32")
    prompts = [np.random.default_rng(n).integers(3, 259, 5 + n).tolist() for n in range(6)]
    # A token that the target says early in one answer ends that answer.
    stop = answer(target, prompts, 30, 512)[0][13]
    object.__setattr__(target.info, "stop_tokens", frozenset({stop}))
    answers = answer(target, prompts, 30, 512)
    assert len(answers[0]) <= 14 and max(map(len, answers)) == 30

    spec = spec_with(vocab_size=264, mask_token_id=tiny_models.SPARE)
    extractor, matrices = Packed(target, spec.target_layers), (target.embedding, target.head)
    replay = Replay(prompts, answers, 256, lambda p: extractor(p.tokens, p.positions).numpy())
    # Half learning the answers by heart gives rounds of every length.
    trainer = steps.Trainer(steps.plan_with(spec=spec, tokens=256, anchors=64))
    trainer.frozen = type(trainer.frozen)(*(matrix.numpy() for matrix in matrices))
    for n in range(16):
        trainer([(replay._features[0], *replay._packs[0][:3], np.array([0, n], np.uint32))])
    write_export(tmp_path / "export", spec, trainer.arrays()["weights"], {})

    draft = functools.partial(
        jit_draft(spec, "xla"), read_export(tmp_path / "export")[1], *trainer.frozen
    )
    ours = replay.measure(draft, 50, jax.devices()[0])
    theirs, compared = authors_model(tmp_path / "export"), []
    for prompt, tokens, rounds in zip(prompts, answers, ours.rounds, strict=True):
        run = dflash.model.dflash_generate(
            theirs, target.model, torch.tensor([prompt]), 30, [stop], return_stats=True
        )
        assert run.output_ids[0].tolist() == prompt + tokens
        assert sum(rounds) == len(tokens) - 1
        # dflash shrinks its block within a block of the limit.
        whole = sum(start <= 30 - 4 for start in np.cumsum([0, *rounds[:-1]]))
        assert run.acceptance_lengths[:whole] == rounds[:whole]
        compared += rounds[:whole]
    assert set(compared) == {1, 2, 3, 4}
