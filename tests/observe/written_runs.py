"""Run folders written by hand, with numbers that a test chooses."""

from areal_bus import load_config
from areal_bus.config.render import commented
from areal_bus.events import Status
from areal_bus.records import Answer, Group, Rollout, pack_ids
from areal_bus.store.evaluations import EvaluatedGroup, EvaluationWriter
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.store.lines import append_rows
from areal_bus.store.rollouts import write_rollouts
from tests.support.models import make_tokenizer

MARKUP = "<script>document.title='run'</script><img src=x> $^$ {{ 7 * 7 }}"


def written_run(path, *overrides, rewards=(0.5,), step_s=1.0, accuracies=None, metrics=None, **info):
    """`accuracies` are by step, and `metrics` gives more of a step's figures."""
    folder = RunFolder(path)
    folder.create()
    settings = {"model": "/models/absent", "output": str(path), "data": {"train": "/data/train.jsonl"}}
    folder.config.write_text(commented(load_config(settings, overrides)))
    folder.write_info(RunInfo(**{"id": path.name, "model_fingerprint": "m", "data_fingerprint": "d"} | info))
    required = {name: field for name, field in Status.model_fields.items() if field.is_required()}
    status = {name: 0 if field.annotation is int else None for name, field in required.items()}
    status |= {"output": str(path), "state": "finished", "steps": len(rewards), "workers": [], "ports": {}}
    folder.status.write_text(Status(**status).model_dump_json())
    common = {"samples": 4, "response_tokens": 40, "staleness_max": 1, "tokens_by_lag": {"0": 30, "1": 10}}
    rows = [
        {"step": step, "elapsed_s": step * step_s, "reward_mean": reward, "loss": 1 / step, **common}
        for step, reward in enumerate(rewards, 1)
    ]
    append_rows(folder.metrics, [row | (metrics(row["step"]) if metrics else {}) for row in rows])
    for step, accuracy in (accuracies or {}).items():
        add_evaluation(folder, step, accuracy=accuracy)
    return folder


def add_evaluation(folder, step, groups=(), name="held", **figures):
    if groups:
        writer = EvaluationWriter(folder, step, name, len(groups))
        for row, group in enumerate(groups):
            writer.add(EvaluatedGroup(lease="e", row=row, discarded=None, group=group))
    line = {"step": step, "set": name, "accuracy": 0.5, "stderr": 0.05, "setup": "a"}
    append_rows(folder.evals, [line | figures])


def add_batch(folder, step, groups):
    rollouts = [
        Rollout(lease="g", row=row, epoch=0, fate="trained", group=group) for row, group in enumerate(groups)
    ]
    write_rollouts(folder.rollouts(step), rollouts)


def group_of(prompt, response, reward, reason="", source="", **fields):
    """In the tiny model's tokens."""
    prompt_ids, ids = (make_tokenizer().encode(text, add_special_tokens=False) for text in (prompt, response))
    answer = Answer.of(ids, [0.0] * len(ids), [0] * len(ids), reward)
    answer = answer.model_copy(update={"logged": {"judge/reason": reason}} | fields)
    return Group(raw_prompt_ids=pack_ids(prompt_ids), answers=[answer], source=source)
