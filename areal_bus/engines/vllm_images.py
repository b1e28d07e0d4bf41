"""Giving vLLM prompts whose images are already tokens.

vLLM's processor reads each image alone, for the tensors that its model wants. They go to the engine with our
own ids and places, so vLLM expands nothing again, and a placeholder that was sampled stays an ordinary token.
"""

import asyncio
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import structlog
import torch
import transformers

from areal_bus.config.schema import Config
from areal_bus.engines.protocol import ModelInput
from areal_bus.errors import UserError
from areal_bus.images import Image
from areal_bus.models.loading import load_empty
from areal_bus.models.placed_images import placed_in_ids
from areal_bus.models.vision import Vision
from areal_bus.models.vision_check import processor_or_refusal
from areal_bus.store.image_files import pixels
from areal_bus.system.threads import in_thread

log = structlog.get_logger()
_KEPT_IMAGES = 32  # the answers of a group come together, and an episode's turns soon after each other


class VllmImages:
    """`arguments` start vLLM with the vision tower. They are empty if it can only read text."""

    def __init__(self, config: Config, model: Path, on_gpu: bool) -> None:
        self.arguments: dict[str, Any] = {}
        self._tower_changes = config.images.train_tower
        self._items: OrderedDict[str, asyncio.Task[tuple[Any, int]]] = OrderedDict()
        self.refusal = self._load_processor(config, model, on_gpu)
        if not self.refusal:
            self.arguments = {
                "language_model_only": False,
                "skip_tokenizer_init": False,
                "limit_mm_per_prompt": {"video": 0, "audio": 0},
                "mm_processor_kwargs": dict(config.images.processor),
                # Its cache would leave out an image that it has sent once, even if that request is cancelled.
                "mm_processor_cache_gb": 0,
                "mm_device_do_normalize": False,  # our pixels are normalised already
            }

    def _load_processor(self, config: Config, model: Path, on_gpu: bool) -> str | None:
        """Returns the reason if images must be refused."""
        if config.generator.vllm.get("language_model_only"):
            return "generator.vllm.language_model_only is set"
        if isinstance(found := processor_or_refusal(empty := load_empty(model), model, config.images), str):
            return found
        self._processor = found
        if Vision(empty).is_two_way and not on_gpu:
            return "on a CPU, vLLM cannot let an image's tokens see each other. Set generator.engine=torch"
        try:
            transformers.AutoProcessor.from_pretrained(model)  # as vLLM will, with its part for video
        except Exception as error:  # transformers raises many kinds
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            reason = f"vLLM cannot load its processor ({cause}). Set generator.engine=torch"
            log.warning("this engine will read only text, and refuse images", reason=reason)
            return reason
        return None

    async def engine_input(self, llm: Any, prompt: ModelInput, more_ids: list[int], version: int) -> Any:
        from vllm.inputs import mm_input, tokens_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        if prompt.media and self.refusal:
            raise UserError(f"the prompt has images, and the model cannot read them: {self.refusal}.")
        ids = prompt.ids_with_images() + more_ids
        if not (images := placed_in_ids(ids)):
            return tokens_input(ids)
        items, ranges = [], []
        for digest, places, image in images:
            assert image
            item, tokens = await asyncio.shield(self._item(llm, image))
            if tokens != len(places):
                raise UserError(
                    f"image {digest} has {len(places)} tokens in its prompt, and vLLM makes {tokens} of it. "
                    "Leave generator.vllm.mm_processor_kwargs out, or set generator.engine=torch."
                )
            is_embed = torch.from_numpy(np.isin(np.arange(places[0], places[-1] + 1), places))
            items.append(item)
            ranges.append(
                PlaceholderRange(int(places[0]), len(is_embed), None if is_embed.all() else is_embed)
            )
        # vLLM keeps features by these names, and generator.swap=keep_cache does not make it drop them.
        names = [f"{image.digest}/{version if self._tower_changes else 0}" for image in images]
        tensors = MultiModalKwargsItems({"image": items})
        return mm_input(list(map(int, ids)), tensors, {"image": names}, {"image": ranges})

    def _item(self, llm: Any, image: Image) -> asyncio.Task[tuple[Any, int]]:
        if image.digest not in self._items:
            self._items[image.digest] = asyncio.create_task(self._process(llm, image))
            if len(self._items) > _KEPT_IMAGES:
                self._items.popitem(last=False)
        self._items.move_to_end(image.digest)
        return self._items[image.digest]

    async def _process(self, llm: Any, image: Image) -> tuple[Any, int]:
        """vLLM's tensors for an image, and how many features it will make of them."""
        processor = self._processor
        alone = {
            "prompt_token_ids": [processor.processor.tokenizer.convert_tokens_to_ids(processor.placeholder)],
            "multi_modal_data": {"image": [await in_thread(pixels, image)]},
            "multi_modal_uuids": {"image": [image.digest]},
        }
        (processed,) = await llm.renderer.render_cmpl_async([alone])
        (item,), (places,) = processed["mm_kwargs"]["image"], processed["mm_placeholders"]["image"]
        # vLLM resizes with torchvision if it can, which rounds otherwise than the trainer's Pillow.
        ours, theirs = (await in_thread(processor.tensors, [image]))["pixel_values"], item["pixel_values"]
        if isinstance(theirs.data, torch.Tensor) and theirs.data.squeeze().shape == ours.squeeze().shape:
            theirs.data = ours.reshape(theirs.data.shape).to(theirs.data.dtype)
        return item, places.get_num_embeds()
