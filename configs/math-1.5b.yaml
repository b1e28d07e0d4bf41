# The paper's 1.5B math run, on 16 nodes of eight 80 GB GPUs. It has not been run at this size.
# Name your own files in data, and your site's options in cluster.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  train: data/math/train.jsonl
  eval: {aime24: data/math/aime2024.jsonl}
eval: {every: 20, samples: 32, temperature: 0.6, top_p: 0.95}
rollout: {group_size: 16, max_prompt_tokens: 1024, max_new_tokens: 27648, temperature: 1.0}
staleness: {max: 8, stragglers: keep}
algorithm: {preset: areal}
train:
  steps: 250
  batch_size: 512
  minibatches: 4
  lr: 2.0e-5
  betas: [0.9, 0.95]
  eps: 1.0e-5
  weight_decay: 0.05
  max_grad_norm: 1.0
  micro_batch_tokens: 32768
  logits_chunk_tokens: 2048
  # Faster, and needs most of the 80 GB. Set it to true on a smaller GPU, or where layers are not compiled.
  activation_checkpointing: false
  checkpoint_every: 5
keep: {rollouts: 5}
cluster: {nodes: 16, gpus_per_node: 8, reward_cpus: 16}
