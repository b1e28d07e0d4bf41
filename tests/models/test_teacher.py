"""Which models may teach which, decided before any weights load."""

import json
import shutil

import pytest

from areal_bus import UserError
from areal_bus.config.load import default_config
from areal_bus.config.render import commented
from areal_bus.inputs import read_inputs
from areal_bus.store.folder import RunFolder, RunInfo
from tests.models.test_hub import hub, other_model, sharded  # noqa: F401 - fixtures
from tests.support.model_hub import NAME
from tests.support.models import SHAPE, edit_config

IDS = SHAPE["vocab_size"]


@pytest.fixture
def teacher(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "teacher")


@pytest.fixture
def read(tiny_model, teacher, tmp_path):
    settings = f"model={tiny_model}", f"output={tmp_path / 'run'}", f"teacher.model={teacher}"
    return lambda *more: read_inputs(default_config([*settings, "algorithm.preset=distill", *more]))


def edit_vocabulary(folder, changes):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= changes
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_a_teacher_with_another_tokenizer_is_refused(read, teacher):
    edit_vocabulary(teacher, {"x": 27, "y": 26})
    with pytest.raises(UserError, match=r"teacher\.model .*another tokenizer.* id 26 is 'x' .* and 'y'"):
        read()


def test_more_tokens_padding_and_another_template_are_no_reason(read, teacher):
    edit_vocabulary(teacher, {"<think>": IDS})
    edit_config(teacher, vocab_size=IDS + 8)
    (teacher / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert read().teacher.folder == teacher


def test_a_teacher_that_cannot_score_the_students_tokens_is_refused(read, teacher):
    edit_config(teacher, vocab_size=IDS - 1)
    with pytest.raises(UserError, match=f"only ids below {IDS - 1}"):
        read()


def test_the_teacher_must_hold_a_training_answer_but_not_an_evaluations(read, teacher):
    edit_config(teacher, max_position_embeddings=100)
    assert read(
        "rollout.max_prompt_tokens=60", "rollout.max_new_tokens=40", "eval.max_new_tokens=500"
    ).teacher
    with pytest.raises(UserError, match=r"holds 100 tokens.* may have 101"):
        read("rollout.max_prompt_tokens=61", "rollout.max_new_tokens=40")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("teacher.model=/no/such/teacher", "teacher.model /no/such/teacher: no such folder"),
        ("teacher.revision=main", "teacher.revision is for a model on the Hugging Face hub"),
    ],
)
def test_a_teacher_that_cannot_be_found_is_refused(read, setting, words):
    with pytest.raises(UserError, match=words):
        read(setting)


@pytest.mark.slow
def test_a_tokenizer_in_the_older_format_is_compared_too(read, teacher):
    model = json.loads((teacher / "tokenizer.json").read_text())["model"]
    (teacher / "tokenizer.json").unlink()
    (teacher / "vocab.json").write_text(json.dumps(model["vocab"] | {"x": 27, "y": 26}))
    (teacher / "merges.txt").write_text("#version: 0.2\n")
    (teacher / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(UserError, match="id 26 is 'x' to the student, and 'y' to the teacher"):
        read()


def test_a_run_stays_on_its_teachers_commit_and_refuses_another(read, hub, other_model):  # noqa: F811
    began = read(f"teacher.model={NAME}")
    folder, teacher = RunFolder(began.config.output), began.teacher
    folder.create()
    folder.config.write_text(commented(began.config))
    recorded = {"teacher_fingerprint": teacher.fingerprint, "teacher_commit": teacher.commit}
    folder.write_info(RunInfo(id="run", model_fingerprint="", data_fingerprint="", **recorded))
    hub.push(other_model, "main", "v2")
    shutil.rmtree(teacher.folder.parents[1])
    assert read(f"teacher.model={NAME}").teacher.commit == hub.first
    with pytest.raises(UserError, match="a different teacher"):
        read(f"teacher.model={NAME}", "teacher.revision=v2")
    with pytest.raises(UserError, match=r'no branch, tag or commit "v9".*teacher\.revision'):
        read(f"teacher.model={NAME}", "teacher.revision=v9")


def test_a_damaged_tokenizer_is_refused(read, teacher):
    (teacher / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="its tokenizer cannot be read"):
        read()


def test_the_user_is_told_when_a_reward_is_only_reported(read):
    assert any("only reported" in note for note in read().notes)
    assert not any("only reported" in note for note in read("algorithm.reward_weight=1").notes)


def test_a_teachers_setting_needs_a_teacher():
    with pytest.raises(UserError, match=r"teacher\.workers would have no effect"):
        default_config(["teacher.workers=2"])


@pytest.mark.parametrize("own", ["final", "weights/3"])
def test_a_teacher_that_the_run_itself_would_overwrite_is_refused(read, teacher, tmp_path, own):
    with pytest.raises(UserError, match=r"teacher\.model .*would replace or delete it"):
        read(f"teacher.model={shutil.copytree(teacher, tmp_path / 'run' / own)}")
