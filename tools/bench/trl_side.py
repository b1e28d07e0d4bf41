"""TRL's GRPOTrainer on one of our configs. It leaves metrics and weights where a run of ours would.

usage: python -m tools.bench.trl_side CONFIG GRPO_SETTINGS_AS_JSON
"""

import json
import sys
from typing import Any

import datasets
import torch
import transformers
import trl

from areal_bus import Config, load_config
from areal_bus.data.dataset import DataSet
from areal_bus.store.folder import RunFolder
from tools.bench.rewards import trl_reward


class Recorder(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        self._folder, self._saves = RunFolder(config.output), config.train.lr > 0
        self._rewards: list[float] = []
        self._tokens, self._score = 0, trl_reward(config)

    def reward(
        self, completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any
    ) -> list[float]:
        self._tokens = sum(map(len, completion_ids))
        self._rewards = self._score(completions, answer)
        return self._rewards

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        (self._folder.path / "started").touch()

    def on_step_end(self, _: Any, state: Any, __: Any, model: Any, **___: Any) -> None:
        if self._saves:
            model.save_pretrained(self._folder.weights(state.global_step))
            self._folder.prune("weights", state.global_step - 1)
        row = {"response_tokens": self._tokens, "reward_mean": sum(self._rewards) / len(self._rewards)}
        with self._folder.metrics.open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    config, on_gpu = load_config(sys.argv[1]), torch.cuda.is_available()
    tasks = [
        {"prompt": task["messages"], "answer": task["answer"]}
        for task in DataSet(config.data.train, config).as_understood()
    ]
    settings = {
        "seed": config.seed,
        "max_steps": config.train.steps,
        "learning_rate": config.train.lr,
        "lr_scheduler_type": "constant",
        "num_generations": config.rollout.group_size,
        "per_device_train_batch_size": config.rollout.group_size,
        "gradient_accumulation_steps": config.train.batch_size,
        "max_completion_length": config.rollout.max_new_tokens,
        "temperature": config.rollout.temperature,
        "beta": 0.0,
        "gradient_checkpointing": False,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "save_strategy": "no",
        "report_to": [],
    } | json.loads(sys.argv[2])
    settings["model_init_kwargs"] = {"dtype": "float32"} | settings.get("model_init_kwargs", {})
    recorder = Recorder(config)
    trl.GRPOTrainer(
        config.model,
        recorder.reward,
        args=trl.GRPOConfig(config.output, **settings),
        train_dataset=datasets.Dataset.from_list(tasks),
        callbacks=[recorder],
    ).train()
