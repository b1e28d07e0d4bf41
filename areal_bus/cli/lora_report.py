"""What `check` says of LoRA, and of a model that is an adapter. It reads none of the model's weights."""

from collections.abc import Iterator

from areal_bus.inputs import Inputs
from areal_bus.learning.lora import plan_lora
from areal_bus.models.adapter_weights import starting_matrices
from areal_bus.models.loading import load_empty
from areal_bus.models.lora_targets import features, has_stacked_experts, kinds
from areal_bus.models.starting_adapter import base_of, starting_adapter
from areal_bus.models.towers import towers
from areal_bus.store.folder import RunFolder


def lora_lines(inputs: Inputs) -> Iterator[str]:
    """Raises UserError for a target or an adapter that does not fit its model."""
    config, model, lora = inputs.config, inputs.model, inputs.config.lora
    if (teacher := inputs.teacher) and starting_adapter(teacher.folder):
        starting_matrices(load_empty(teacher.folder), teacher.folder)
    if not (lora.rank or starting_adapter(model)):
        return
    empty = load_empty(model)
    if start := starting_matrices(empty, model):
        use = "LoRA goes on training it" if lora.rank else "It is merged in, and all the weights are trained"
        base = base_of(model, config.model, config.model_revision).name
        yield f"model: a LoRA adapter on {len(start)} layers of {base}. {use}."
    if not lora.rank:
        return
    layers, _ = plan_lora(empty, config, model)
    trained = lora.rank * sum(sum(features(layer)) for layer in layers.values())
    named = f"{len(layers)} layers ({', '.join(kinds(layers))})"
    yield f"lora: rank {lora.rank} on {named}, {trained / 1e6:.2f}M trained parameters"
    if has_stacked_experts(empty):
        yield "lora: the routed experts are not adapted"
    if towers(empty) and not config.images.train_tower:
        yield "lora: the towers are not adapted. To adapt them, set images.train_tower=true."
    size = f"about {4 * trained / 1e6:.1f} MB"
    if lora.publish == "adapter":
        yield f"lora: each version is a peft adapter of {size}"
    elif not RunFolder(config.output).holds_a_run():  # a run cannot change it
        yield f"lora: each version is a whole merged model. With lora.publish=adapter it would be {size}."
