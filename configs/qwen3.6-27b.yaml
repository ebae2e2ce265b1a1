# The shape of the released drafter for Qwen3.6-27B, with the paper's optimizer.
#   python -m dflash_jax.train qwen3.6-27b --data chats.jsonl --out runs/qwen3.6-27b
#
# The target takes 54 GB, so on 80 GB cards it needs a GPU apart from the drafter's.
target:
  model: Qwen/Qwen3.6-27B
data:
  reuse: 1
  pack_tokens: 4096
drafter:
  block_size: 16
  target_layers: [1, 16, 31, 46, 61]
  layer_types: [sliding, sliding, sliding, sliding, full]
  window: 2048
  heads: 32
  kv_heads: 8
  head_dim: 128
  intermediate_size: 17408
  rope_theta: 1e7
  mask_token_id: 248070
loss:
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
  anchors: 512
