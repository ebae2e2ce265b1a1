# A small drafter for a small model, sized for a CPU.
#   python -m dflash_jax.train quickstart
#
# quickstart.jsonl holds 610 model-written prompts (510 Python tasks, 50 word problems, 50 requests
# for explanations or advice), each with the target's own greedy answer of at most 128 tokens.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: quickstart.jsonl
  pack_tokens: 512
  eval_prompts: 40
  eval_tokens: 112
  feature_cache: true # on a CPU the target costs more than the drafter
drafter:
  layers: 2
  block_size: 8
  target_layers: [1, 14, 27]
optim:
  name: adamw # on a CPU, Muon would cost several times as much as so small a step
  lr: 1e-3
train:
  follow_budget: false
  steps: 1000
  anchors: 24
  packs_per_step: 1
  log_every: 50
  save_every: 250
out: runs/quickstart
