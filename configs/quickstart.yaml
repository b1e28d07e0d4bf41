# A 135M model learns one-step word problems in a few minutes, on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/quickstart
data:
  train: builtin:word_problems/train
  eval: builtin:word_problems/test
eval: {every: 10, samples: 1}
rollout: {group_size: 8, max_new_tokens: 48, temperature: 1.0}
staleness: {max: 2, stragglers: wait}
generator: {engine: auto, max_concurrent: 128}
algorithm: {preset: grpo, average: token}
train: {steps: 20, batch_size: 4, lr: 2.0e-5, micro_batch_tokens: 512}
