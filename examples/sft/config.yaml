model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/warm
data:
  train: examples/sft/worked.jsonl
  eval: examples/held_out.jsonl
reward:
  function: examples/reward.py:number_and_unit  # for the evaluations only
algorithm: {preset: sft}
rollout: {max_new_tokens: 96}
eval: {every: 8, temperature: 0}
train: {steps: 16, batch_size: 8, lr: 1.0e-4, micro_batch_tokens: 512}
