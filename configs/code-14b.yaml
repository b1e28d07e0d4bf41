# The paper's 14B code run, on 32 nodes of eight 80 GB GPUs. It has not been run at this size.
# Name your own files in data, and your site's options in cluster.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-14B
data:
  train: data/code/train.jsonl
  eval: data/code/test.jsonl
eval: {every: 20, samples: 8, temperature: 0.6, top_p: 0.95}
reward: {function: code}
rollout: {group_size: 16, max_prompt_tokens: 1024, max_new_tokens: 27648, temperature: 1.0}
staleness: {max: 4, stragglers: keep}
generator: {tensor_parallel: 2}
algorithm: {preset: areal}
train:
  steps: 80
  batch_size: 512
  minibatches: 4
  lr: 2.0e-5
  betas: [0.9, 0.95]
  eps: 1.0e-5
  weight_decay: 0.05
  max_grad_norm: 1.0
  micro_batch_tokens: 32768
  logits_chunk_tokens: 2048
  checkpoint_every: 5
keep: {rollouts: 5}
cluster: {nodes: 32, gpus_per_node: 8, reward_cpus: 32}
