# make openenv; areal-bus train examples/environments/openenv.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/openenv
data:
  train: workflow:tasks:size=500
  eval: workflow:tasks:size=8
rollout:
  workflow: examples/environments/workflows.py:guessing
  group_size: 8
  max_turns: 4
  max_turn_tokens: 8
  max_new_tokens: 256
algorithm: {preset: grpo}
train: {steps: 2, batch_size: 2, lr: 2.0e-5, micro_batch_tokens: 512}
