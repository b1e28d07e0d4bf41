"""Supervised runs through the command line: the manual's example, a resume, and what `check` says."""

import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from areal_bus.cli.demonstration_report import demonstration_lines
from areal_bus.errors import UserError
from areal_bus.inputs import read_inputs
from areal_bus.observe.rollouts import answer_rows
from areal_bus.schedule.data_order import DataOrder
from areal_bus.store.folder import RunFolder
from tests.support.chats import ChatModel, said, template
from tests.support.demonstrations import supervised_config
from tests.support.forking import fork_roles
from tests.support.models import make_model
from tests.support.runs import read_rows
from tests.test_examples import EXAMPLES, ROOT, blocks, commands

PAGE = ROOT / "docs/supervised.md"
SHORT, LONG = {"prompt": "Why?", "response": "So."}, {"prompt": "Why?", "response": "So. " * 20}


def test_the_page_quotes_the_example_as_it_is():
    assert blocks(PAGE, "json")[0] in (EXAMPLES / "sft/worked.jsonl").read_text()
    assert blocks(PAGE, "yaml")[0] == (EXAMPLES / "sft/config.yaml").read_text()


@pytest.mark.slow
def test_the_example_learns_resumes_in_order_and_starts_an_rl_run(tmp_path, command, tiny_model):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    model = tmp_path / yaml.safe_load(blocks(PAGE, "yaml")[0])["model"]
    model.parent.mkdir()
    model.symlink_to(tiny_model)

    def run(*arguments):
        return command(*arguments, prepare=(fork_roles,)).succeed()

    check, warm_start, rl = commands(PAGE, "areal-bus")
    assert re.search(r"supervised: \d+ tokens to learn in 64 rows of train", run(*check))
    sets = "train.lr=3e-3", "keep.rollouts=all"
    run(*warm_start, *sets, "train.steps=7")
    run(*warm_start, *sets)
    warm = RunFolder(tmp_path / "runs/warm")
    metrics, rows = read_rows(warm.metrics.read_text()), list(answer_rows(warm))
    assert [row["step"] for row in metrics] == list(range(1, 17))
    assert metrics[-1]["loss"] < 0.7 * metrics[0]["loss"] and metrics[-1]["reward_mean"] is None
    order = DataOrder(64, 0, True)
    assert [(row["step"], row["row"]) for row in rows] == [
        (position // 8 + 1, order.locate(position)[1]) for position in range(128)
    ]
    evaluations = read_rows(warm.evals.read_text())
    assert [(row["step"], row["tasks"]) for row in evaluations] == [(0, 16), (7, 16), (8, 16), (16, 16)]

    run(*rl, "train.lr=0", "train.steps=1", "data.eval=null")
    final, after = (
        load_file(tmp_path / f"runs/{name}/final/model.safetensors") for name in ("warm", "units")
    )
    assert all(torch.equal(final[name], after[name]) for name in final)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatModel(
        make_model(tmp_path_factory.mktemp("model"), vocab_size=320), template("qwen3_5_nothink")
    )


def checked(model, rows, data=None, **rollout):
    inputs = read_inputs(supervised_config(model, rows, data, rollout=rollout))
    return "\n".join(demonstration_lines("train", inputs.train_set, model.chat(), inputs))


def test_check_marks_what_is_learned(model):
    chat = [said("user", "A"), said("assistant", "B"), said("user", "C"), said("assistant", "D\nE")]
    lines = checked(model, [{"messages": chat}]).splitlines()
    assert [line for line in lines if line.startswith("  +")] == [
        "  + B<|im_end|>",
        "  + D",
        "  + E<|im_end|>",
    ]
    assert lines[-1] == "supervised: 6 tokens to learn in 1 rows of train"


def test_check_counts_every_row_that_is_too_long_and_names_the_setting(model):
    rows = [SHORT] * 97 + [LONG, LONG, {"prompt": "Why? " * 30, "response": "So."}]
    printed = checked(model, rows, max_new_tokens=20, max_prompt_tokens=40)
    assert re.search(r"warning: 2 of 100 rows of train will be skipped.*max_new_tokens is 20", printed)
    assert re.search(r"warning: 1 of 100 rows of train will be skipped.*max_prompt_tokens is 40", printed)
    with pytest.raises(UserError, match=r"nothing to train on.*rollout.max_new_tokens is 20"):
        checked(model, [LONG], max_new_tokens=20)


def test_check_refuses_a_reply_that_the_template_cannot_hold_or_counts_it(model):
    rows = [SHORT, SHORT | {"response": "<think>Hmm.</think>So."}]
    with pytest.raises(UserError, match=r"task 2: .*turns reasoning off.*data.chat_template_args"):
        checked(model, rows)
    assert "1 of 2 rows of train will be skipped" in checked(model, rows, {"bad_rows": "skip"})
