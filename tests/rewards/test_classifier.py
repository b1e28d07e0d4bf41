"""The classifier reward, against plain transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from areal_bus.config.load import default_config
from areal_bus.data.prompts import Prompt
from areal_bus.errors import UserError
from areal_bus.events import Details
from areal_bus.rewards import classifier
from areal_bus.rewards.frameworks import Attempt
from tests.support.classifiers import make_classifier
from tests.support.models import make_tokenizer

LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}


def reward_of(folder, **settings):
    overrides = [f"reward.classifier.{key}={value}" for key, value in {"model": folder, **settings}.items()]
    reward = classifier.create(default_config(["reward.function=classifier", *overrides]))
    details = Details(prompt_json=Prompt([{"role": "user", "content": "why?"}]).as_json())
    return lambda response: reward(Attempt(response, {}, "the policy's template", [], [], False, details))


def plain_logits(folder, *texts):
    inputs = make_tokenizer()(*texts, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0]


def test_a_reward_model_gives_its_logit_for_the_templated_chat(tmp_path):
    folder = make_classifier(tmp_path, num_labels=1)
    reward = reward_of(folder)
    assert reward("so") == {"score": pytest.approx(plain_logits(folder, "q:why?q:so a:")[0]), "tokens": 13}
    assert reward("<think>hm</think>so") == reward("so") != reward("no")
    assert reward("so<end>")["tokens"] > 13 + len("end")  # and not the one special token


@pytest.mark.parametrize(
    ("kind", "squash"),
    [
        (None, lambda x: x.softmax(0)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", lambda x: x),
    ],
)
def test_a_label_gets_its_probability_for_a_pair_or_for_the_response(tmp_path, kind, squash):
    folder = make_classifier(tmp_path, "bert", has_template=False, problem_type=kind, **LABELS)
    both, alone = reward_of(folder, label="good"), reward_of(folder, label="fair", reads="response")
    assert both("so")["score"] == pytest.approx(squash(plain_logits(folder, "why?", "so"))[2])
    assert alone("so")["score"] == pytest.approx(squash(plain_logits(folder, "so"))[1])


@pytest.mark.parametrize(("kind", "positions"), [("bert", 8), ("roberta", 9)])
def test_input_past_the_context_is_an_error_or_is_cut_and_counted(tmp_path, kind, positions):
    folder = make_classifier(tmp_path, kind, num_labels=1, max_position_embeddings=positions)
    with pytest.raises(UserError, match="has 10 tokens, over its limit of 8"):
        reward_of(folder, reads="response")("0123456789")
    for way, kept in (("keep_start", "01234567"), ("keep_end", "23456789")):
        reward, score = reward_of(folder, reads="response", too_long=way), plain_logits(folder, kept)[0]
        assert reward("0123456789") == {"score": pytest.approx(score), "tokens": 10, "cut": 1}
        assert reward(kept)["cut"] == 0
    with pytest.raises(UserError, match="more than the 8 that the model holds"):
        reward_of(folder, max_tokens=9)


def test_a_head_that_transformers_would_make_up_is_refused(tmp_path):
    folder = make_classifier(tmp_path, "bert", num_labels=1)
    AutoModelForSequenceClassification.from_pretrained(folder).base_model.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder, architectures=None)
    config.save_pretrained(folder)
    with pytest.raises(UserError, match=r"its weights lack classifier\.bias"):
        reward_of(folder)
