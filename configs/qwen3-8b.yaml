# The DFlash paper's recipe (arXiv 2602.06036) for Qwen3-8B.
#   python -m dflash_jax.train qwen3-8b --data chats.jsonl --out runs/qwen3-8b
#
# The paper trains on about 800k prompts whose answers the target itself wrote.
#
# It draws 512 anchors from each sequence, and ours are per pack. To keep its anchors per supervised
# token, set train.anchors to 512 x the chats in a pack (the log gives rows and packs). 2,048 is
# that for chats of about 1,000 tokens.
target:
  model: Qwen/Qwen3-8B
data:
  max_length: 3072
  pack_tokens: 4096
  thinking: false
  reuse: 1
drafter:
  layers: 5
  block_size: 16
  target_layers: [1, 9, 17, 25, 33]
  mask_token_id: 151669
loss:
  terms: {ce: 1}
  weighting: decay
  gamma: 7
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
  anchors: 2048
