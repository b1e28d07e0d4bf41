model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/stock
data:
  train: examples/agents/tasks.jsonl
reward:
  function: math
rollout:
  command: [.venv/agents/bin/python, examples/agents/openai_client.py]
  group_size: 4
  max_prompt_tokens: 4096  # smolagents writes a long system prompt
  max_new_tokens: 1024
  max_turn_tokens: 128
train: {steps: 2, batch_size: 2, lr: 2.0e-5}
