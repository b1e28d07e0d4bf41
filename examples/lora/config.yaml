# The quickstart's task, with a LoRA adapter. Each version in weights/ is a peft adapter of 10 MB.
include: quickstart
output: runs/lora
lora: {rank: 8, publish: adapter}
train: {lr: 3.0e-4}  # an adapter needs ten or more times the rate of full training
