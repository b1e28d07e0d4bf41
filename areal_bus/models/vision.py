"""Showing images to a model whose forward pass gets a row of many sequences' parts.

The tower reads each image by itself, with transformers' `get_image_features`. A hook then gives the forward
pass one feature for each placeholder in the row, and the positions that each sequence would have alone.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from areal_bus.errors import UserError
from areal_bus.images import Image, ImageToken
from areal_bus.models.image_processor import ImageProcessor
from areal_bus.models.placed_images import PlacedImage, Segment
from areal_bus.models.towers import tower_parameters, towers, why_no_images
from areal_bus.models.visibility import Visibility

KEPT_FEATURE_BYTES = 1 << 30  # in host memory
_KEPT_SHIFT_BYTES = 1 << 26
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # what models call the mark on an image's tokens


class _Part(NamedTuple):
    """The placeholders of one image that a segment holds."""

    placed: PlacedImage
    own: slice  # which of the image's placeholders they are
    places: NDArray[np.int64]  # in the row


class RecentTensors:
    """By digest. The least recently used go when there are too many bytes."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self._bytes = limit_bytes, 0
        self._tensors: OrderedDict[str, Tensor] = OrderedDict()

    def __len__(self) -> int:
        return len(self._tensors)

    def get(self, digest: str, make: Callable[[], Tensor]) -> Tensor:
        if digest in self._tensors:
            self._tensors.move_to_end(digest)
            return self._tensors[digest]
        made = make()
        self._tensors[digest] = made.cpu()
        self._bytes += made.nbytes
        while self._bytes > self.limit_bytes:
            self._bytes -= self._tensors.popitem(last=False)[1].nbytes
        return made

    def clear(self) -> None:
        self._tensors.clear()
        self._bytes = 0


class Vision:
    """It refuses images until `vision_check.start_vision` has given it a processor and tried it.

    An image's features are L x N x E: for each of its N placeholders, the embedding, and then whatever the
    model adds at its first layers, as Qwen3-VL does.
    """

    processor: ImageProcessor
    read_image: Callable[[str], Image]  # for a `PlacedImage` that has only its digest

    def __init__(self, pretrained: Any) -> None:
        self.refusal: str | None = why_no_images(pretrained) or "it was not set up for them"
        self.is_trained = False
        self.features = RecentTensors(KEPT_FEATURE_BYTES)
        self._pretrained, self._shifts = pretrained, RecentTensors(_KEPT_SHIFT_BYTES)
        self._tower_sums: list[int] = []  # when the kept features were made
        self._are_split: list[bool] = []  # for each of L, whether the model takes a tensor for each image
        accepted = inspect.signature(pretrained.forward).parameters
        self.token_types = next((name for name in _TOKEN_TYPES if name in accepted), None)
        # Gemma 3 lets an image's tokens see each other in all layers, and Gemma 4 in those with a window.
        self._two_way_in_all = self.token_types == "token_type_ids"
        two_way = getattr(pretrained.config.get_text_config(), "use_bidirectional_attention", None)
        self.is_two_way = self._two_way_in_all or two_way == "vision"

    def require_images(self) -> None:
        if self.refusal:
            raise UserError(f"the prompt has images, and the model cannot read them: {self.refusal}.")

    def weights(self) -> list[nn.Parameter]:
        """The tower's and its connector's."""
        return [weight for name, weight in tower_parameters(self._pretrained).items() if "audio" not in name]

    def forget_if_the_tower_changed(self) -> None:
        """After a swap. A frozen tower comes back as it was, so its features stay."""
        if self.features and self._tower_sums != self._summed_tower():
            self.features.clear()

    def _summed_tower(self) -> list[int]:
        """Of the bits, so that no change is lost in rounding. An adapter's matrices are buffers."""
        buffers = (buffer for tower in towers(self._pretrained).values() for buffer in tower.buffers())
        held = (tensor.detach() for tensor in (*self.weights(), *buffers) if tensor.is_floating_point())
        bits = (tensor.flatten().view(torch.int16) for tensor in held)
        return list(torch.stack([tensor.sum(dtype=torch.int32) for tensor in bits]).tolist())

    @contextmanager
    def showing(self, segments: Sequence[Segment], visibility: Visibility | None = None) -> Iterator[bool]:
        """Each forward pass within must be of these segments. Gives whether images change that pass.

        `visibility` is the layout's, if the pass has one with several tokens of a sequence.
        """
        if not any(segment.images for segment in segments):
            yield False
            return
        self.require_images()
        parts, options = list(_parts(segments)), dict[str, Any]()
        with ExitStack() as hooks:
            if parts:
                options["mm_encoder_outputs"] = self._encoder_outputs(parts, hooks)
            if hasattr(self._pretrained.base_model, "get_rope_index"):
                positions_3T = torch.cat(list(map(self._positions, segments)), 1)
                options["position_ids"] = positions_3T[:, None].to(self._device)
            if self.is_two_way and visibility:
                visibility.open_blocks(_runs(parts), self._two_way_in_all)

            def add_options(_: nn.Module, arguments: Any, given: dict[str, Any]) -> tuple[Any, Any]:
                if parts and self.is_two_way and "areal_layout" not in given:  # the model makes its mask
                    given = given | {str(self.token_types): self._marks(*segments)}
                return arguments, given | options

            hooks.enter_context(self._pretrained.register_forward_pre_hook(add_options, with_kwargs=True))
            yield bool(options)

    @property
    def _device(self) -> torch.device:
        device: torch.device = self._pretrained.get_input_embeddings().weight.device
        return device

    def _encoder_outputs(self, parts: list[_Part], hooks: ExitStack) -> dict[str, Any]:
        """It is filled when the model has embedded the row, which it does before it looks for images.

        The model wants a feature for every id that is the placeholder's, even one that it sampled itself.
        Such a token gets its own embedding, as it does in a row with no image.
        """
        distinct = {part.placed.digest: part.placed for part in parts}
        features = {digest: self._features(placed) for digest, placed in distinct.items()}
        shown_LNE = torch.cat([features[part.placed.digest][:, part.own] for part in parts], 1)
        places_N = torch.from_numpy(np.concatenate([part.places for part in parts])).to(self._device)
        outputs: dict[str, Any] = {}
        row: list[Tensor] = []

        def note_ids(_: nn.Module, arguments: Any, given: dict[str, Any]) -> None:
            row[:] = [(given["input_ids"] if "input_ids" in given else arguments[0])[0]]

        def fill(_: nn.Module, _inputs: Any, embedded_1TE: Tensor) -> None:
            places_P = (row[0] == self.processor.token).nonzero()[:, 0]
            own_PE = embedded_1TE[0, places_P]
            rows_LPE = torch.stack([own_PE, *[torch.zeros_like(own_PE)] * (len(shown_LNE) - 1)])
            rows_LPE = rows_LPE.index_copy(1, torch.searchsorted(places_P, places_N), shown_LNE.to(own_PE))
            first, *later = (
                (rows_PE,) if is_split else rows_PE[None]
                for rows_PE, is_split in zip(rows_LPE, self._are_split, strict=True)
            )
            outputs["image"] = SimpleNamespace(pooler_output=first, deepstack_features=later)

        hooks.enter_context(self._pretrained.register_forward_pre_hook(note_ids, with_kwargs=True))
        hooks.enter_context(self._pretrained.get_input_embeddings().register_forward_hook(fill))
        return outputs

    def _features(self, placed: PlacedImage) -> Tensor:
        def encode() -> Tensor:
            image = placed.image or self.read_image(placed.digest)
            # Mistral 3 fails on a lone feature, whose dimension it squeezes away.
            copies = 2 if len(placed.places) == 1 else 1
            return self._encode(image, copies).chunk(copies, 1)[0]

        if not (self.is_trained or self.features):
            self._tower_sums = self._summed_tower()
        features_LNE = encode() if self.is_trained else self.features.get(placed.digest, encode)
        if features_LNE.shape[1] != len(placed.places):
            raise UserError(
                f"image {placed.digest} has {len(placed.places)} tokens in its prompt, and this model makes "
                f"{features_LNE.shape[1]} of it. Use the model and images.processor that made the prompt."
            )
        return features_LNE.to(self._device)

    def _encode(self, image: Image, copies: int = 1) -> Tensor:
        encode = self._pretrained.base_model.get_image_features
        tensors = _accepted_by(encode, self.tensors(image, copies))
        # Attention's backward pass on a CPU is far slower in bf16.
        in_fp32 = self.is_trained and self._device.type == "cpu" and self._dtype == torch.float32
        with torch.autocast("cpu", enabled=False) if in_fp32 else ExitStack():
            output = encode(**tensors, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        self._are_split = [not isinstance(level, Tensor) for level in levels]
        joined = (level if isinstance(level, Tensor) else torch.cat(list(level)) for level in levels)
        return torch.stack([level.flatten(0, -2) for level in joined])

    @property
    def _dtype(self) -> torch.dtype:
        return next(next(iter(towers(self._pretrained).values())).parameters()).dtype

    def tensors(self, image: Image, copies: int = 1) -> dict[str, Tensor]:
        """The processor's, as the tower takes them."""
        device, dtype = self._device, self._dtype
        return {
            name: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in self.processor.tensors([image] * copies).items()
        }

    def _positions(self, segment: Segment) -> Tensor:
        """3 x T: time, height and width. After an image, text goes on from its largest position."""
        positions_3T = torch.arange(segment.start, segment.end).repeat(3, 1)
        for placed in segment.images:
            shifts_3N = self._shifts.get(placed.digest, partial(self._shifts_of, placed))
            if (own := _within(placed, segment)).start < own.stop:
                positions_3T[:, placed.places[own] - segment.start] += shifts_3N[:, own]
            positions_3T[:, max(placed.places[-1] + 1 - segment.start, 0) :] += shifts_3N[:, -1:]
        return positions_3T

    def _shifts_of(self, placed: PlacedImage) -> Tensor:
        """How far from its place each placeholder's position is, and then that of the text which follows."""
        image = placed.image or self.read_image(placed.digest)
        ids = [*self.processor.ids(image), 0]
        marks_T = torch.tensor([isinstance(token, ImageToken) for token in ids])
        index = self._pretrained.base_model.get_rope_index
        given = self.processor.tensors([image]) | dict.fromkeys(_TOKEN_TYPES, marks_T[None].int())
        positions_3T = index(torch.tensor([ids]), **_accepted_by(index, given))[0][:, 0]
        marks_T[-1] = True
        shifts_3N: Tensor = (positions_3T - torch.arange(len(ids)))[:, marks_T]
        return shifts_3N

    def _marks(self, segment: Segment) -> Tensor:
        marks_1T = torch.zeros(1, segment.end, dtype=torch.long, device=self._device)
        for placed in segment.images:
            marks_1T[0, placed.places[placed.places < segment.end]] = 1
        return marks_1T


def _accepted_by(function: Callable[..., Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    accepted = inspect.signature(function).parameters
    return {name: tensor for name, tensor in tensors.items() if name in accepted}


def _within(placed: PlacedImage, segment: Segment) -> slice:
    return slice(*np.searchsorted(placed.places, [segment.start, segment.end]).tolist())


def _parts(segments: Sequence[Segment]) -> Iterator[_Part]:
    before = 0
    for segment in segments:
        for placed in segment.images:
            if (own := _within(placed, segment)).start < own.stop:
                yield _Part(placed, own, placed.places[own] - segment.start + before)
        before += segment.end - segment.start


def _runs(parts: list[_Part]) -> list[tuple[int, int]]:
    """The start and end, in the row, of each unbroken run of an image's placeholders."""
    runs = (
        run for part in parts for run in np.split(part.places, np.flatnonzero(np.diff(part.places) > 1) + 1)
    )
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]
