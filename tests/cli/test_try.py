"""`areal-bus try`, and the workflows that it shares with `areal-bus eval`."""

import json
import os
import re
import sys

import pytest

from tests.support.processes import Call, until
from tests.support.runs import questions, write_rows

CODE = """
import asyncio, json, signal, sys, urllib.request

def ask(url, key, text):
    body = {"model": "any", "max_tokens": 4, "messages": [{"role": "user", "content": text}]}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    return json.load(reply)["choices"][0]["message"]["content"] or ""

async def over_http(episode):
    return await episode.grade(await asyncio.to_thread(ask, episode.base_url, episode.api_key, "by http"))

async def two_turns(episode):
    await episode.generate(3)
    await episode.tell("again")
    return await episode.grade(await episode.generate(3))

async def raises(episode):
    await episode.generate(3)
    raise KeyError("no such tool")

async def exits(episode):
    sys.exit(0)

async def hangs(episode):
    await asyncio.Event().wait()

async def debugged(episode):
    reply, hidden = await episode.generate(3), 6 * 7
    breakpoint()
    return await episode.grade(reply)

async def debugged_reward(response, **row):
    score = 0.0
    breakpoint()
    await asyncio.sleep(0)
    return score

def half(response, **row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math_verify does, which needs the main thread
    return 0.5

def quarter(response, **row):
    return 0.25

def broken(response, **row):
    return 1 / 0

if __name__ == "__main__":
    import os
    question = json.load(sys.stdin)["question"]
    print("it said", ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], f"agent {question}"))
    if "3" in question:
        sys.exit("the agent gives up")
"""


@pytest.fixture
def code(tmp_path):
    (file := tmp_path / "mine.py").write_text(CODE)
    return file


def test_a_group_is_printed_with_its_turns_and_rewards_and_no_run_folder_is_made(run, command, code):
    rewards = f"reward.function={{'{code}:half': 1, '{code}:quarter': 2}}"
    settings = f"rollout.workflow={code}:two_turns", "rollout.max_new_tokens=30", rewards
    shown = command("try", run.config, *settings, "--row", 7, "--answers", 3).succeed()
    assert re.findall(r"^answer (\d): reward 1, half=0.5, quarter=0.25", shown, re.M) == ["1", "2", "3"]
    assert shown.count("| q:what is 7? a:") == 1 and shown.count("again") == 3
    assert len(re.findall(r"^  [24]\. model \(version 0, [123] tokens\)", shown, re.M)) == 6
    assert not run.folder.path.exists()


def test_a_built_in_reward_grades_a_whole_group(run, command):
    write_rows(run.data, questions(4, answer="12345"))
    trial = command("try", run.config, "reward.function=math")
    assert len(re.findall(r"^answer \d: reward 0", trial.succeed(), re.M)) == 4


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("rollout.workflow={}:raises", "KeyError: 'no such tool'"),
        ("rollout.workflow={}:exits", "called sys.exit(0)"),
        ("rollout.workflow={}:hangs", "made no progress for 1 s"),
        ("reward.function={}:broken", "ZeroDivisionError"),
    ],
)
def test_a_failure_is_shown_with_its_place_and_fails_the_command(run, command, code, setting, cause):
    trial = command("try", run.config, setting.format(code), "rollout.episode_timeout_s=1", "--answers", 2)
    assert trial.wait() == 1 and "2 of 2 answers failed" in trial.err
    assert cause in trial.out and f'{code}", line' in trial.out


def read_from(path):
    os.dup2(os.open(path, os.O_RDWR), 0)
    sys.stdin = open(0)  # noqa: SIM115


def test_a_breakpoint_in_a_workflow_or_a_reward_has_stdin_and_no_time_limit(run, command, code, tmp_path):
    os.mkfifo(keyboard := tmp_path / "keyboard")
    own = f"rollout.workflow={code}:debugged", f"reward.function={code}:debugged_reward"
    limits = "rollout.episode_timeout_s=1", "reward.timeout_s=0.5"
    trial = command("try", run.config, *own, *limits, "--answers", 1, prepare=(read_from, keyboard))
    for place, typed in (("debugged", "p hidden"), ("debugged_reward", "score = 0.75")):
        until(lambda place=place: re.search(rf"mine.py\(\d+\){place}\(\)", trial.out) or not trial.running)
        assert trial.running, trial.out
        keyboard.write_text(f"import time; time.sleep(1.5)\n{typed}\ncontinue\n")
    assert "(Pdb) 42\n" in trial.succeed() and "answer 1: reward 0.75" in trial.out


@pytest.mark.parametrize("setting", ["rollout.workflow={}:debugged", "reward.function={}:debugged_reward"])
def test_quitting_the_debugger_ends_every_answer(run, command, code, tmp_path, setting):
    (keyboard := tmp_path / "keyboard").write_text("quit\n")
    trial = command("try", run.config, setting.format(code), prepare=(read_from, keyboard))
    assert trial.wait() == 1 and "error: you quit the debugger" in trial.err
    assert trial.out.count("(Pdb)") == 1


@pytest.mark.parametrize("kind", ["command", "base_url"])
def test_try_and_eval_serve_an_agent_over_http(run, command, code, tiny_model, kind):
    agent = f"rollout.command={json.dumps([sys.executable, str(code)])}"
    settings = (
        agent if kind == "command" else f"rollout.workflow={code}:over_http",
        f"reward.function={code}:half",
    )
    trial = command("try", run.config, *settings, "--answers", 1)
    evaluation = command("eval", tiny_model, "--config", run.config, run.eval_set(questions(2)), *settings)
    assert ("agent what is 0?" if kind == "command" else "by http") in trial.succeed()
    assert "answer 1: reward 0.5" in trial.out and json.loads(evaluation.succeed())["accuracy"] == 0.5
    assert ("  graded\n    | it said" in trial.out) == (kind == "command")
    if kind == "command":
        failing = command("try", run.config, *settings, "--answers", 1, "--row", 3)
        assert failing.wait() == 1 and "the agent gives up" in failing.out and "what is 3?" in failing.out
    assert not run.folder.path.exists()


def test_a_row_or_a_number_of_answers_that_cannot_be_played_is_refused(run, command):
    def refusal(*options):
        return Call("try", run.config, *options).refuse()

    assert "the last task of data.train is 39" in refusal("--row", 40)
    assert "generator.max_concurrent" in refusal("--answers", 100_000)
    long = command("try", run.config, "rollout.max_prompt_tokens=3", "--row", 3)
    assert "row 3 has too long a prompt" in long.refuse()
