# areal-bus train examples/environments/reasoning_gym.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/reasoning_gym
data:
  train: reasoning_gym:chain_sum:size=500,max_terms=2,max_digits=2
  eval: reasoning_gym:chain_sum:size=16,max_terms=2,max_digits=2
rollout: {group_size: 8, max_new_tokens: 48}
algorithm: {preset: grpo}
train: {steps: 2, batch_size: 2, lr: 2.0e-5, micro_batch_tokens: 512}
