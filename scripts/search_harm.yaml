# What each rate does to a trained drafter in a short run on little data from its own target.
# Give search_recipes.py that run's target and chats, and drafter.init_from. The same are held out.
seconds: 2
packs: 40
common:
  loss.vocabulary: sampled
  loss.terms: kl
trials:
  as it came: {time: 0}
  Muon's rate: {}
  half of it: {optim.lr_factor: 0.5}
  a quarter: {optim.lr_factor: 0.25}
  a tenth: {optim.lr_factor: 0.1}
  AdamW at 3e-4: {optim.name: adamw, optim.lr_factor: 0.5}
