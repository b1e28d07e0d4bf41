# A 135M model learns to call a tool for products that it cannot work out, in minutes on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/calculator
data:
  train: examples/calculator/train.jsonl
  eval: examples/calculator/held_out.jsonl
eval: {every: 10}
rollout:
  workflow: examples/calculator/workflow.py:with_a_calculator
  group_size: 8
  max_turns: 2
  max_turn_tokens: 48
  max_new_tokens: 128
  temperature: 0.8
staleness: {max: 1}
algorithm: {preset: grpo, average: token}
train: {steps: 20, batch_size: 4, lr: 1.0e-5, micro_batch_tokens: 1024}
