# Trials for the `adapt` recipe. Give search_recipes.py a fine-tune, its chats and drafter.init_from.
seconds: 8
packs: 130
common:
  data.eval_prompts: 384
  loss.vocabulary: sampled
  loss.terms: kl
  optim.lr_factor: 0.25
trials:
  as it came: {time: 0}
  a quarter of Muon's rate: {}
  Muon's rate: {optim.lr_factor: 1}
  half of it: {optim.lr_factor: 0.5}
  a tenth: {optim.lr_factor: 0.1}
  ce: {loss.terms: ce}
  writing share 0.5: {time: 0.68, data: 1.5}
  AdamW at 3e-4: {optim.name: adamw, optim.lr_factor: 0.5}
