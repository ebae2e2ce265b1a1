# Trials for the `best` recipe on SmolLM2-135M-Instruct, as search_recipes.py takes them.
# Time and data are a ninth and a seventh of those in a run of five minutes.
seconds: 15
packs: 190
common:
  data.eval_prompts: 512
  drafter.mask_token_id: 16
  drafter.window: 256
  drafter.causal: false
  loss.vocabulary: sampled
  loss.terms: kl
trials:
  start: {}
  ce: {loss.terms: ce}
  dflash2: {drafter.kind: dflash2}
  lilicorr: {drafter.kind: lilicorr}
  3 layers: {drafter.layers: 3}
  weight decay 0.3: {optim.weight_decay: 0.3}
  256 anchors: {train.anchors: 256}
  half the rate: {optim.lr_factor: 0.5}
  # With a share of 0.33 in a run of five minutes as the unit.
  writing share 0.5: {time: 0.68, data: 1.5}
  blocks of 10: {drafter.block_size: 10}
  lk: {loss.terms: lk}
  weight decay 1: {optim.weight_decay: 1}
  7 layers: {drafter.layers: 7, drafter.target_layers: [1, 8, 14, 20, 27]}
  1024 anchors: {train.anchors: 1024}
  writing share 0.2: {time: 1.25, data: 0.6}
  full attention: {drafter.window: null}
  another seed: {train.seed: 1}
