"""Setting a model up for images, if our way of showing one agrees with the model's own forward pass."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import PIL.Image
import structlog
import torch
from torch import Tensor

from areal_bus.config.images import ImagesConfig
from areal_bus.errors import UserError
from areal_bus.images import Image, ImageToken
from areal_bus.models import self_check
from areal_bus.models.causal import CausalModel
from areal_bus.models.image_processor import ImageProcessor
from areal_bus.models.pack import Pack, Tree
from areal_bus.models.placed_images import Segment, placed_in_ids
from areal_bus.models.source import has_an_image_processor
from areal_bus.models.towers import why_no_images

log = structlog.get_logger()
_TRIAL_SIZE = (256, 64)  # not square, so that rows and columns differ, and few tiles if it is cut into them


def made_up_image(size: tuple[int, int], seed: int = 0) -> Image:
    colours = bytes((seed + index) * 101 % 256 for index in range(48))
    blocks = PIL.Image.frombytes("RGB", (4, 4), colours).resize(size, PIL.Image.Resampling.NEAREST)
    blocks.save(file := io.BytesIO(), "PNG")
    return Image.of(file.getvalue())


def processor_or_refusal(pretrained: Any, folder: Path, config: ImagesConfig) -> ImageProcessor | str:
    """A processor that fails is an error only if the user has given it options."""
    if reason := why_no_images(pretrained):
        return reason
    if not has_an_image_processor(folder):
        return "its folder has no preprocessor_config.json or processor_config.json"
    try:
        return ImageProcessor(folder, config)
    except UserError as error:
        if config.processor:
            raise
        return str(error).removesuffix(".")


@torch.no_grad()
def start_vision(model: CausalModel, folder: Path, config: ImagesConfig, dtype: torch.dtype) -> None:
    """A model that fails still reads text. It then refuses the first image, and says why."""
    vision = model.vision
    if isinstance(found := processor_or_refusal(model.pretrained, folder, config), str):
        vision.refusal = found
        return
    vision.processor, vision.refusal = found, None
    try:
        error_size = _difference_from_own_pass(model)
        if not error_size <= self_check.tolerance(dtype, whole_layers=True):
            vision.refusal = f"its own forward pass gives other results than ours ({error_size:.2g} apart)"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a family with another interface fails in any way
        vision.refusal = f"it takes them in a way that is not supported ({type(error).__name__}: {error})"
    vision.features.clear()
    if vision.refusal:
        log.warning("this model will read only text, and refuse images", reason=vision.refusal)


def _difference_from_own_pass(model: CausalModel) -> float:
    """Relative, in the decoder's outputs. Positions must be equal, since rounding could hide their effect."""
    vision, pretrained, image = model.vision, model.pretrained, made_up_image(_TRIAL_SIZE)
    text = [token for token in model.ordinary_ids(12) if token != vision.processor.token]
    ids = [*text[:4], *vision.processor.ids(image), *text[4:]]
    pack = Pack([Tree(ids, [()])], model.device)
    passes: list[tuple[Tensor | None, Tensor]] = []

    def note(_module: Any, _arguments: Any, given: dict[str, Any], output: Any) -> None:
        passes.append((given.get("position_ids"), output[0][0].float()))

    tensors = vision.tensors(image)
    if vision.token_types:
        tensors[vision.token_types] = pack.ids_T.new_tensor(
            [[isinstance(token, ImageToken) for token in ids]]
        )
    with pretrained.get_decoder().register_forward_hook(note, with_kwargs=True):
        with _own_attention(pretrained):
            pretrained(input_ids=pack.ids_T[None], use_cache=False, logits_to_keep=1, **tensors)
        with vision.showing([Segment(placed_in_ids(ids), 0, len(ids))], pack.visibility):
            model.hidden(pack.ids_T, pack.positions_T, pack)
    (own_positions, own_TE), (positions, ours_TE) = passes
    if own_positions is not None and positions is not None and not (own_positions[-3:] == positions).all():
        raise NotImplementedError("its positions differ from those of get_rope_index")
    return float((ours_TE - own_TE).norm() / own_TE.norm())


@contextmanager
def _own_attention(pretrained: Any) -> Iterator[None]:
    config = pretrained.config.get_text_config()
    ours, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = ours
        if hasattr(pretrained.base_model, "rope_deltas"):  # it would move the next sequence that has a cache
            pretrained.base_model.rope_deltas = None
