model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/mix
data:
  train:
    arithmetic:
      path: builtin:word_problems/train
      weight: 3
    units:
      path: examples/questions.jsonl
      weight: {1: 0, 4: 3}
      prompt_template: "{prompt} Give the number and its unit."
      reward: examples/reward.py:number_and_unit
      workflow: examples/workflow.py:with_a_hint
  eval:
    units: examples/held_out.jsonl
rollout: {group_size: 4, max_new_tokens: 96, max_turn_tokens: 32}
train: {steps: 4, batch_size: 4, lr: 2.0e-5, micro_batch_tokens: 512}
