model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/judged
data:
  train: examples/questions.jsonl
  eval: examples/held_out.jsonl
reward:
  function: judge
  judge:
    url: http://127.0.0.1:8411/v1
    model: stand-in
    rubric: {file: examples/judge/rubric.md}
rollout: {group_size: 8, max_new_tokens: 48}
algorithm: {preset: grpo}
train: {steps: 2, batch_size: 2, lr: 2.0e-5, micro_batch_tokens: 512}
