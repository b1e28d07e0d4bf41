# GSM8K on one node of eight GPUs: six generate and two train. It has not been run on GPUs.
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
eval: {every: 25, temperature: 0}
rollout: {group_size: 8, max_prompt_tokens: 512, max_new_tokens: 1024}
staleness: {max: 2}
train: {steps: 150, batch_size: 256, lr: 3.0e-6, ranks: 2, micro_batch_tokens: 16384}
cluster: {gpus_per_node: 8, reward_cpus: 8}
