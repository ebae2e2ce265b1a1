# The DFlash paper's loss and optimizer (arXiv 2602.06036), for any target.
#   python -m dflash_jax.train paper --target MODEL --data chats.jsonl --out runs/paper
#
# docs/recipes.md compares it with the default. qwen3-8b.yaml also has the paper's anchors.
data:
  reuse: 1 # whole epochs
loss:
  terms: {ce: 1}
  weighting: decay
  vocabulary: all
optim:
  name: adamw
  lr: 6e-4
  schedule: cosine
  warmup: 0.04
  clip: 1.0
train:
  follow_budget: false
  epochs: 6
