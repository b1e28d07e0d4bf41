model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/units
data:
  train: examples/questions.jsonl
  eval: examples/held_out.jsonl
reward:
  function: examples/reward.py:number_and_unit
rollout: {group_size: 8, max_new_tokens: 48}
staleness: {max: 2}
algorithm: {preset: grpo}
train: {steps: 2, batch_size: 2, lr: 2.0e-5, micro_batch_tokens: 512}
