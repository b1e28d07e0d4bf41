"""What the fork server imports once, so that no process of a run has to."""

import gc

import fsspec  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.auto.tokenization_auto
import transformers.models.llama.modeling_llama  # noqa: F401

import areal_bus.controller.coordinator
import areal_bus.engines.torch_engine
import areal_bus.learning.learner
import areal_bus.rewards.math
import areal_bus.weights.fetching  # noqa: F401
import tests.support.runs  # noqa: F401

gc.freeze()  # or a collection in each forked process would walk all of this, and so copy it
