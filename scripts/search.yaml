# Trials for the `best` recipe on SmolLM2-135M-Instruct, as search_recipes.py takes them.
seconds: 7
packs: 260
common:
  data.eval_prompts: 256
  drafter.mask_token_id: 16
  drafter.window: 256
  drafter.causal: false
  loss.vocabulary: sampled
trials:
  start: {}
  dflash2: {drafter.kind: dflash2}
  kl: {loss.terms: kl}
  3 layers: {drafter.layers: 3}
  1024 anchors: {train.anchors: 1024}
  twice the rate: {optim.lr: 0.0056}
  weight decay: {optim.weight_decay: 0.1}
  causal: {drafter.causal: true}
  another seed: {train.seed: 1}
  half the rate: {optim.lr: 0.0014}
  lilicorr: {drafter.kind: lilicorr}
  # With a share of 0.33 in a run of five minutes as the unit.
  writing share 0.5: {time: 0.68, data: 1.5}
  writing share 0.2: {time: 1.25, data: 0.6}
  full attention: {drafter.window: null}
  blocks of 10: {drafter.block_size: 10, train.anchors: 768}
  256 anchors: {train.anchors: 256}
  dflash2 with kl: {drafter.kind: dflash2, loss.terms: kl}
  dflash2 with 3 layers: {drafter.kind: dflash2, drafter.layers: 3}
  7 layers: {drafter.layers: 7, drafter.target_layers: [1, 8, 14, 20, 27]}
