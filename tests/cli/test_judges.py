"""The judge and the classifier through the commands, and the examples of docs/judges.md."""

import json
import re
import shutil
import socket

import pytest
import yaml

from areal_bus import UserError, load_config
from areal_bus.inputs import read_inputs
from tests.support.classifiers import make_classifier
from tests.support.judge_server import JudgeServer
from tests.support.runs import questions, read_rows, write_rows
from tests.test_examples import EXAMPLES, ROOT, blocks, commands

PAGE = ROOT / "docs/judges.md"
KEY = "sk-0123456789-secret"
JUDGE = ["reward.function=judge", "reward.judge={url: 'http://127.0.0.1:1/v1', model: m, rubric: Be fair.}"]
WITH_KEY = "reward.judge.api_key_env=JUDGE_KEY"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with JudgeServer(key=KEY) as started:
        yield started


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    return make_classifier(tmp_path_factory.mktemp("sentiment"), "bert", has_template=False, id2label=labels)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("reward.judge.url=null", "needs reward.judge.url"),
        ("reward.judge.model=null", "needs reward.judge.model"),
        ("reward.judge.rubric=null", "needs reward.judge.rubric"),
        ("reward.judge.rubric.file=absent.md", "cannot read absent.md"),
        ("reward.judge.rubric=rubric.md", "Set reward.judge.rubric.file=rubric.md"),
        ("reward.judge.url=localhost:8000", "should be an address"),
        ("reward.judge.url=http://localhost:port/v1", "should be an address"),
        (f"reward.judge.url=http://me:{KEY}@localhost/v1", "cannot hold a user, a password"),
        (f"reward.judge.url=http://localhost/v1?key={KEY}", "cannot hold a user, a password"),
        (f"reward.judge.api_key_env={KEY}", "not the key itself"),
        (f"reward.judge.api_key={KEY}", 'Did you mean "reward.judge.api_key_env"'),
        (f"reward.judge.request.api_key={KEY}", "cannot hold api_key"),
        ("reward.judge.api_key_env=NO_SUCH_KEY", "NO_SUCH_KEY, which is not set"),
        (f"cluster.env.JUDGE_KEY={KEY}", "cluster.env is stored with the run"),
        ("cluster.sbatch.export=NONE", "Add JUDGE_KEY to it"),
        ("reward.judge.request.stream=true", "cannot set stream"),
        ("reward.judge.scale=[5, 1]", "the lowest score and then a higher one"),
        ("reward.function=math", "reward.judge.url has no effect"),
        ("reward.classifier.label=good", "reward.classifier.label has no effect"),
        ("reward.classifier.device=gpu", "should be cpu, or a GPU"),
    ],
)
def test_check_refuses_a_mistake_and_does_not_repeat_a_key(call, run, monkeypatch, mistake, message):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    said = call("check", run.config, *JUDGE, WITH_KEY, mistake, status=2).err
    assert message in said and KEY not in said


def test_check_refuses_what_is_no_classifier_or_no_label(call, run, tiny_model, sentiment):
    for settings, message in [
        ({}, "needs reward.classifier.model"),
        ({"model": "/absent"}, "reward.classifier.model /absent: no such folder"),
        ({"model": str(tiny_model)}, "is a LlamaForCausalLM, not a sequence classifier"),
        ({"model": str(sentiment)}, "set reward.classifier.label to the one to reward: NEGATIVE, POSITIVE"),
        ({"model": str(sentiment), "label": "good"}, "should be one of NEGATIVE, POSITIVE"),
        ({"model": str(sentiment), "revision": "v2"}, "revision is for a hub model"),
    ]:
        given = "reward.function=classifier", f"reward.classifier={json.dumps(settings)}"
        assert message in call("check", run.config, *given, status=2).err


@pytest.mark.slow
def test_check_refuses_an_address_with_no_server_and_a_wrong_key(call, run, server, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        address = f"reward.judge.url=http://127.0.0.1:{ours.getsockname()[1]}/v1"
        assert "no server answers" in call("check", run.config, *server.overrides, address, status=2).err
    monkeypatch.setenv("JUDGE_KEY", "sk-wrong")
    said = call("check", run.config, *server.overrides, WITH_KEY, status=2).err
    assert "HTTP 401. Check the key in JUDGE_KEY" in said and "sk-wrong" not in said


def test_evaluations_compare_only_under_one_rubric(run, tmp_path):
    def setup(*overrides):
        config = load_config(run.config, [*JUDGE, run.eval_set(questions(2)), *overrides])
        return read_inputs(config).eval_setup("held")

    (tmp_path / "rubric.txt").write_text("Be fair.\r\n", encoding="utf-8-sig")
    assert setup() == setup("reward.judge.retries=1", f"reward.judge.rubric.file={tmp_path}/rubric.txt")
    assert len({setup(), setup("reward.judge.rubric=Be harsh."), setup("reward.judge.model=other")}) == 3


def mix(run, **rewards):
    sources = {name: {"path": str(run.data), "reward": reward} for name, reward in rewards.items()}
    return f"data.train={json.dumps(sources)}"


def test_a_source_may_not_set_a_judge_that_it_does_not_use(run):
    unused = {"function": run.settings["reward"]["function"]}
    read_inputs(load_config(run.config, [*JUDGE, mix(run, a={}, b=unused)]))
    with pytest.raises(UserError, match=r"reward\.judge\.rubric has no effect"):
        read_inputs(
            load_config(run.config, [*JUDGE, mix(run, a={}, b=unused | {"judge": {"rubric": "Hm."}})])
        )


@pytest.mark.slow
def test_grade_uses_a_sources_rubric_in_a_sum_and_waits_past_the_rewards_limit(call, run, server, tmp_path):
    (tmp_path / "own.md").write_text("The source's own.")
    own = {
        "function": {"judge": 2, run.settings["reward"]["function"]: 0},
        "judge": {"rubric": {"file": "own.md"}},
    }
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "why?", "response": "12ab"}])
    server.delay_s = 1.2
    given = *server.overrides, WITH_KEY, mix(run, a=own), "reward.timeout_s=1", "data.system_prompt=Be brief."
    (row,) = read_rows(call("grade", rows, *given, "--config", run.config, "--source", "a").out)
    assert row["reward"] == 1 and row["logged"]["judge/reason"] == "2 of its 4 characters are digits."
    system, user = (message["content"] for message in server.requests[0].body["messages"])
    assert "The source's own." in system and "system: Be brief.\n\nuser: why?" in user


@pytest.mark.slow
def test_the_pages_judge_trains_and_its_key_is_nowhere(call, command, server, tmp_path, tiny_model):
    assert blocks(PAGE, "yaml")[0] == (EXAMPLES / "judge/config.yaml").read_text()
    load_config("quickstart", [f"reward={json.dumps(yaml.safe_load(blocks(PAGE, 'yaml')[1])['reward'])}"])
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    ours = f"reward.judge.url={server.url}", WITH_KEY, f"model={tiny_model}", "rollout.max_new_tokens=8"
    grade, check, train, rollouts, _ = commands(PAGE, "areal-bus")
    assert [row["reward"] > 0 for row in read_rows(call(*grade, *ours).out)] == [True, True, True, False]
    assert "the judge is stand-in" in call(*check, *ours).out and len(server.requests) <= 4 + 2 * 4 * 4
    printed = command(*train, *ours, "bus.heartbeat_s=0.1").succeed()
    answers = read_rows(call(*rollouts).out)
    assert len(answers) == 32 and any(answer["reward"] for answer in answers)
    for answer in answers:
        digits, length = map(int, re.fullmatch(r"(\d+) of its (\d+) .*", answer["reason"]).groups())
        assert answer["reward"] == pytest.approx(digits / max(length, 1), abs=1e-3)
    assert re.search(r"<prompt-\w+>\nConvert", server.requests[-1].body["messages"][1]["content"])
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in [printed.encode(), *stored])
    assert "with no unit or among needless words" in (tmp_path / "runs/judged/config.yaml").read_text()


@pytest.mark.slow
def test_the_pages_classifier_grades(call, tmp_path, sentiment):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    printed = call(*commands(PAGE, "areal-bus")[-1], f"reward.classifier.model={sentiment}").out
    rewards = {row["reward"] for row in read_rows(printed)}
    assert len(rewards) == 4 and all(0 < reward < 1 for reward in rewards)
