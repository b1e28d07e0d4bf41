"""Unchanged agents of real libraries, run as commands against a real engine whose weights keep changing."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop

from areal_bus import load_config
from areal_bus.records import NOT_SAMPLED
from tests.agents.checks import assert_logprobs_are_those_of_their_versions
from tests.agents.script import SCRIPT
from tests.agents.scripted_model import save_scripted_model, scripted_tokenizer
from tests.agents.swapping import Agent, play_across_swaps
from tests.support.engines import ON_VLLM
from tests.support.runs import read_rows

pytestmark = pytest.mark.agents
HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples/agents"
TASKS = read_rows((EXAMPLES / "tasks.jsonl").read_text())
ON_TORCH = pytest.mark.xdist_group("agents")

# For the second call and the third, whether it goes on from the sampled tokens of the call before.
ONE_PATH = [True, True]  # at most, the client respaces arguments or changes ids
DROPS_REASONING = [True, False]  # only the second reply has any
REWRITES_CALLS = [False, False]  # as prose
SHAPES = {
    "openai_client": ONE_PATH,
    "anthropic_client": ONE_PATH,
    "openai_agents_sdk": ONE_PATH,
    "pydantic_ai_agent": ONE_PATH,
    "langchain_agent": DROPS_REASONING,
    "smolagents_agent": REWRITES_CALLS,
}
TOTAL = "There are 13440 in total."
MODES = {
    "openai_agents": {
        "streaming": (TOTAL, ONE_PATH),
        "streaming_chat_completions": (TOTAL, DROPS_REASONING),
        "previous_response_id": (TOTAL, ONE_PATH),
        "handoff": ("It is signed.", [False]),  # the system prompt and the tools change
        "json_output": ("12", []),
    },
    "langchain": {
        "streaming": (TOTAL, DROPS_REASONING),
        "streaming_responses": (TOTAL, ONE_PATH),
        "anthropic": (TOTAL, ONE_PATH),
        "streaming_anthropic": (TOTAL, ONE_PATH),
        "tool_output": ("34", []),
        "json_output": ("12", []),
    },
    "pydantic_ai": {
        "streaming": (TOTAL, ONE_PATH),
        "streaming_chat_completions": (TOTAL, ONE_PATH),
        "streaming_anthropic": (TOTAL, ONE_PATH),
        "tool_output": ("34", []),
        "json_output": ("12", []),
    },
    "smolagents": {
        "streaming": ("9731", REWRITES_CALLS),
        "code_agent": ("5846", [False]),  # it adds an account of the call to the reply
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    return scripted_tokenizer(SCRIPT)


@pytest.fixture(scope="module")
def weights(tmp_path_factory, tokenizer):
    folders = [
        save_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPT, tokenizer, seed, seed % 2 == 0)
        for seed in range(4)
    ]
    return lambda version: folders[version % 4]


def play(engine, weights, folder, programs, *more_settings):
    """`programs` has each agent's file and row, by name."""
    settings = [f"model={weights(0)}", "dtype=float32", f"generator.engine={engine}", *more_settings]
    settings += ["rollout.max_turn_tokens=null", "rollout.max_new_tokens=6000"]  # room to stall
    hosts, agents = folder / "hosts", {}
    python = ["env", f"PYTHONPATH={HERE}/loopback", f"HOSTS_FILE={hosts}", f"{sys.prefix}/agents/bin/python"]
    for name, (file, row) in programs.items():
        command = f"rollout.command={json.dumps([*python, str(file)])}"
        agents[name] = Agent(load_config(EXAMPLES / "stock.yaml", [*settings, command]), row)
    tokens = uvloop.run(play_across_swaps(list(agents.values()), weights))
    return SimpleNamespace(agents=agents, sampled_tokens=tokens, hosts=set(hosts.read_text().split()))


@pytest.fixture(
    scope="module", params=[pytest.param("torch", marks=ON_TORCH), pytest.param("vllm", marks=ON_VLLM)]
)
def examples(request, weights, tmp_path_factory):
    def task(name):
        items = "screws and washers" if name == "smolagents_agent" else "bolts and nuts"
        return next(row for row in TASKS if items in row["question"])

    programs = {name: (EXAMPLES / f"{name}.py", task(name)) for name in SHAPES}
    assert {file for file, _ in programs.values()} == set(EXAMPLES.glob("*.py"))
    return play(request.param, weights, tmp_path_factory.mktemp("examples"), programs)


@pytest.fixture(params=SHAPES)
def name(request):
    return request.param


@pytest.fixture
def agent(examples, name):
    assert examples.agents[name].answer.error is None, examples.agents[name].answer.error
    return examples.agents[name]


@pytest.fixture(scope="module")
def modes(weights, tmp_path_factory):
    programs = {
        library: (
            HERE / f"modes/of_{library}.py",
            {"question": "?", "answer": "0", "modes": list(MODES[library])},
        )
        for library in MODES
    }
    return play("torch", weights, tmp_path_factory.mktemp("modes"), programs, "rollout.json_output=prompt")


def assert_each_sampled_token_is_in_the_tree_once(agent):
    """With the context that the engine was given, and the logprob and the version that it gave."""
    in_tree = [
        (path["ids"][: place + 1], version, pytest.approx(path["logprobs"][place]))
        for path in agent.sequences
        for place, version in enumerate(path["versions"])
        if version != NOT_SAMPLED
    ]
    from_engine = [
        (call.ids[: len(call.prompt.ids) + place + 1], version, call.completion.logprobs[place])
        for call in agent.calls
        for place, version in enumerate(call.completion.versions)
    ]
    in_tree, from_engine = (sorted(tokens, key=lambda token: token[:2]) for tokens in (in_tree, from_engine))
    assert in_tree == from_engine


def test_weights_change_within_a_call_and_between_calls(agent):
    assert [sorted(set(call.completion.versions)) for call in agent.calls] == [[0, 1], [1], [2, 3]]


def test_every_logprob_is_that_of_the_version_it_names(agent, weights):
    assert_logprobs_are_those_of_their_versions(agent.sequences, weights)


def test_every_sampled_token_is_in_the_tree_once(agent):
    assert_each_sampled_token_is_in_the_tree_once(agent)


def test_the_tool_runs_and_its_results_reach_the_later_calls(agent, name, tokenizer):
    results = ["2650", "7081"] if name == "smolagents_agent" else ["4127", "9313"]
    prompts = [tokenizer.decode(call.prompt.ids) for call in agent.calls]
    assert [[result for result in results if result in prompt] for prompt in prompts] == [
        [],
        results[:1],
        results,
    ]
    assert (agent.answer.reward, agent.answer.truncated) == (1, False), agent.response


def test_the_tree_branches_only_where_the_client_rewrites_its_history(agent, name):
    assert agent.continuations == SHAPES[name]
    assert len(agent.sequences) == 1 + SHAPES[name].count(False)


def test_the_engine_samples_no_token_that_the_trees_lack(examples):
    in_trees = sum(agent.answer.sampled_versions.size for agent in examples.agents.values())
    assert in_trees == examples.sampled_tokens > 0


def test_the_examples_reach_no_host_but_the_endpoint(examples):
    assert examples.hosts == {agent.origin for agent in examples.agents.values()}


@ON_TORCH
@pytest.mark.parametrize("library", MODES)
def test_a_librarys_other_modes_work_and_are_recorded_as_exactly(modes, library, weights):
    agent = modes.agents[library]
    assert agent.answer.error is None, agent.answer.error
    continuations, seen = iter(agent.continuations), {}
    for mode, output in json.loads(agent.response).items():
        seen[mode] = " ".join(str(output).split()), [next(continuations) for _ in MODES[library][mode][1]]
        assert not next(continuations, False)  # the next mode starts afresh
    assert seen == MODES[library]
    assert len(agent.calls) == sum(1 + len(shape) for _, shape in seen.values())
    assert_each_sampled_token_is_in_the_tree_once(agent)
    assert_logprobs_are_those_of_their_versions(agent.sequences, weights)
    assert modes.hosts == {agent.origin for agent in modes.agents.values()}
