# A fresh 135M model learns word problems from the quickstart's trained model, and not from a reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/distill
teacher:
  model: runs/quickstart/final
data:
  train: builtin:word_problems/train
  eval: builtin:word_problems/test
eval: {every: 10}
rollout: {group_size: 8, max_new_tokens: 48, temperature: 1.0}
generator: {max_concurrent: 128}
algorithm: {preset: distill}
train: {steps: 20, batch_size: 4, lr: 2.0e-5, lr_decay: linear, micro_batch_tokens: 512}
