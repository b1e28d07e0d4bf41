# Qwen3-30B-A3B, a mixture of experts, on 8 nodes of eight 80 GB GPUs. It has not been run at this size.
# Name your own files in data, and your site's options in cluster.
model: Qwen/Qwen3-30B-A3B
data:
  train: data/math/train.jsonl
  eval: {aime24: data/math/aime2024.jsonl}
eval: {every: 20, samples: 32, temperature: 0.6, top_p: 0.95}
# A group of this size leaves room for its routes, if you set experts.replay_routing.
rollout: {group_size: 8, max_prompt_tokens: 1024, max_new_tokens: 16384, temperature: 1.0}
staleness: {max: 4, stragglers: keep}
generator: {tensor_parallel: 2, max_concurrent: 64}
algorithm: {preset: areal}
train:
  steps: 200
  batch_size: 128
  minibatches: 4
  lr: 1.0e-6
  betas: [0.9, 0.95]
  max_grad_norm: 1.0
  micro_batch_tokens: 32768
  logits_chunk_tokens: 2048
  checkpoint_every: 10
keep: {rollouts: 5}
cluster: {nodes: 8, gpus_per_node: 8, reward_cpus: 16}
