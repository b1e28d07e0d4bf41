# A 256M vision model learns to count the circles in a picture, on a CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output: runs/pictures
data:
  train: builtin:pictures/train
  eval: builtin:pictures/test
images:
  processor: {do_image_splitting: false}  # 64 tokens for a picture, instead of 17 tiles of 64
eval: {every: 15, temperature: 0}
rollout: {group_size: 16, max_new_tokens: 8, temperature: 1.0}
staleness: {max: 1, stragglers: wait}
generator: {engine: auto, max_concurrent: 128}
algorithm: {preset: grpo, average: token}
train: {steps: 30, batch_size: 8, lr: 1.0e-5, lr_decay: linear, micro_batch_tokens: 512}
