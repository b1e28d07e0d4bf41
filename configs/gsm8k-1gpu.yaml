# GSM8K on one GPU of 24 GB or more, which generator and trainer share. It has not been run on a GPU.
model: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
eval: {every: 50, temperature: 0}
rollout: {group_size: 8, max_prompt_tokens: 512, max_new_tokens: 512}
staleness: {max: 2}
train: {steps: 200, batch_size: 32, lr: 2.0e-6, micro_batch_tokens: 8192}
# These options keep a SLURM job from taking the whole node.
cluster: {gpus_per_node: 1, sbatch: {cpus-per-task: 8, mem: 48G}}
