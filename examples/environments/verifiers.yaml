# make verifiers; areal-bus train examples/environments/verifiers.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/verifiers
data:
  train: workflow:tasks
  eval: workflow:tasks:split=test
rollout:
  workflow: examples/environments/workflows.py:capitals
  group_size: 4
  max_new_tokens: 16
algorithm: {preset: grpo}
train: {steps: 2, batch_size: 2, lr: 2.0e-5, micro_batch_tokens: 512}
