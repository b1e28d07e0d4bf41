# A 256M vision model learns to tell which of four circles is leftmost, on a CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output: runs/pictures
data:
  train: builtin:pictures/train
  eval: builtin:pictures/test
images:
  processor: {do_image_splitting: false}  # 64 tokens for a picture, instead of 17 tiles of 64
eval: {every: 20, temperature: 0}
# The model is sure of its wrong answers too, so at temperature 1 few groups would differ.
rollout: {group_size: 16, max_new_tokens: 3, temperature: 2.0}
staleness: {max: 2, stragglers: wait}
generator: {engine: auto, max_concurrent: 128}
algorithm: {preset: grpo, average: token}
train: {steps: 40, batch_size: 8, lr: 2.0e-5, micro_batch_tokens: 512}
