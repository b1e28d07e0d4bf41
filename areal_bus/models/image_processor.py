"""What the model's own processor makes of an image: ids for the prompt, and tensors for the vision tower."""

import copy
import difflib
import importlib
import importlib.util
import json
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import PIL.Image

from areal_bus.config.images import ImagesConfig
from areal_bus.errors import UserError
from areal_bus.images import Image, ImageToken
from areal_bus.store.image_files import BadImage, pixels

if TYPE_CHECKING:
    from torch import Tensor

_KEPT_IDS = 4096  # images
_KEPT_TENSOR_BYTES = 128 * 2**20
_ABOUT_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_NOT_OPTIONS = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info"}
# Each chat and the engine load in their own thread, and loading edits sys.modules.
_LOADING = threading.Lock()


class _RecentTensors:
    """One for the process, so that an engine finds what the chat has just had made."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[str, ...], dict[str, Tensor]] = OrderedDict()
        self._bytes = 0

    def find(self, key: tuple[str, ...]) -> dict[str, "Tensor"] | None:
        with self._lock:
            if key not in self._kept:
                return None
            self._kept.move_to_end(key)
            return dict(self._kept[key])

    def keep(self, key: tuple[str, ...], tensors: dict[str, "Tensor"]) -> None:
        with self._lock:
            if self._kept.setdefault(key, tensors) is tensors:
                self._bytes += sum(one.nbytes for one in tensors.values())
            while self._bytes > _KEPT_TENSOR_BYTES:
                self._bytes -= sum(one.nbytes for one in self._kept.popitem(last=False)[1].values())


_RECENT = _RecentTensors()


class ImageProcessor:
    """It always resizes with Pillow, so every machine gets the same pixels. Any thread may call it."""

    def __init__(self, model: Path, config: ImagesConfig) -> None:
        from transformers import AutoConfig

        self._options = dict(config.processor)
        self._lock = threading.Lock()
        self._ids: OrderedDict[str, list[int]] = OrderedDict()  # by digest
        try:
            with _LOADING:
                self.processor = load_processor(model, self._options)
            # Each call repeats them, or a default might win. Those such as max_pixels are now part of size.
            kept = vars(self.processor.image_processor)
            self._options = {name: value for name, value in self._options.items() if name in kept}
            self._settings = f"{self.processor.to_json_string()}{self._options}"
            self.placeholder = str(self.processor.image_token)  # what a chat template writes for an image
            self.token: int = AutoConfig.from_pretrained(model).image_token_id  # takes an image's features
            self._run([PIL.Image.new("RGB", (64, 64))])
        except UserError:
            raise
        except Exception as error:  # transformers raises many kinds, its own among them
            given = f" with images.processor={config.processor}" if config.processor else ""
            raise UserError(f"model {model}: its image processor does not work{given}: {error}") from error

    def ids(self, image: Image) -> list[int]:
        """What takes the place of one placeholder. Raises BadImage."""
        ids, count = [], 0
        for token in self._plain_ids(image):
            ids.append(ImageToken(token, image, count) if token == self.token else token)
            count += token == self.token
        return ids

    def text(self, image: Image) -> str:
        """`ids` as text. Its ends may merge with the text around them, as Gemma 3's line breaks do."""
        tokenizer = self.processor.tokenizer
        return str(tokenizer.decode(self._plain_ids(image), clean_up_tokenization_spaces=False))

    def tensors(self, images: Sequence[Image]) -> dict[str, "Tensor"]:
        """The model's arguments for one sequence that shows these images. Do not change them in place."""
        if found := _RECENT.find(self._key(images)):
            return found
        with self._lock:
            return self._process(images)[1] if images else {}

    def _key(self, images: Sequence[Image]) -> tuple[str, ...]:
        return self._settings, *(image.digest for image in images)

    def _plain_ids(self, image: Image) -> list[int]:
        if (ids := self._ids.get(image.digest)) is not None:  # without waiting for another image's turn
            return ids
        with self._lock:
            if image.digest not in self._ids:
                self._ids[image.digest] = self._process([image])[0]
                if len(self._ids) > _KEPT_IDS:
                    self._ids.popitem(last=False)
            return self._ids[image.digest]

    def _process(self, images: Sequence[Image]) -> tuple[list[int], dict[str, "Tensor"]]:
        pictures = [pixels(image) for image in images]
        try:
            output = self._run(pictures)
        except Exception as error:  # as for one that is very narrow. Each processor raises its own kinds.
            sizes = ", ".join(f"{one.width} x {one.height}" for one in pictures)
            raise BadImage(f"is refused by the model's processor, with {sizes} pixels: {error}") from error
        tensors = {name: value for name, value in output.items() if name not in _ABOUT_TEXT}
        _RECENT.keep(self._key(images), tensors)
        return output["input_ids"][0].tolist(), dict(tensors)

    def _run(self, pictures: list[PIL.Image.Image]) -> Any:
        return self.processor(
            text=[self.placeholder * len(pictures)],
            images=[pictures],
            text_kwargs={"add_special_tokens": False, "return_tensors": "pt"},
            images_kwargs=self._options | {"return_tensors": "pt"},
        )


def processors_template(model: Path) -> str | None:
    """The chat template, where only the processor's files have it. The tokenizer's may not know images."""
    if (model / "chat_template.jinja").exists():  # which both read
        return None
    for path in (model / "chat_template.json", model / "processor_config.json"):
        if path.exists() and isinstance(text := json.loads(path.read_bytes()).get("chat_template"), str):
            return text
    return None


def load_processor(model: Path, options: dict[str, Any]) -> Any:
    """transformers' processor for the model, without its parts for video and sound."""
    from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

    # The config finds the class if the files name one that has gone, as many tunes of Qwen2.5-VL do.
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    load = partial(
        AutoImageProcessor.from_pretrained, model, config=config, backend="pil", trust_remote_code=False
    )
    images = load()
    known = sorted(set(images.valid_kwargs.__annotations__) - _NOT_OPTIONS)
    for name in options:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise UserError(
                f"images.processor.{name} is not an option of this model's image processor. "
                f"Did you mean {nearest}? It has: {', '.join(known)}."
            )
    if options:
        images = load(**copy.deepcopy(options))  # some change them in place
    whole = _processor_class(model)
    without_checks = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, mistral_format=False)
    parts = {"image_processor": images, "tokenizer": tokenizer}
    settings, _ = whole.get_processor_dict(model)
    arguments = [parts.get(name) for name in whole.get_attributes()]
    return without_checks.from_args_and_dict(arguments, settings)  # type: ignore[attr-defined]


def _processor_class(model: Path) -> Any:
    from transformers import AutoConfig, ProcessorMixin
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = ProcessorMixin.get_processor_dict(model)[0].get("processor_class")
    if name not in PROCESSOR_MAPPING_NAMES.values():
        name = PROCESSOR_MAPPING_NAMES.get(AutoConfig.from_pretrained(model).model_type)
    for kind in (kind for kind, own in PROCESSOR_MAPPING_NAMES.items() if own == name):
        family = model_type_to_module_name(kind)
        if found := getattr(_processing_module(family), name, None):
            return found
    raise ValueError("transformers has no processor for this kind of model")


def _processing_module(family: str) -> Any:
    """Some import a helper from their torchvision image processor. The one for Pillow has it too."""
    package = f"transformers.models.{family}"
    if not importlib.util.find_spec(name := f"{package}.processing_{family}"):
        return None
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if not (error.name or "").startswith("torchvision"):
            raise
    for_pillow = importlib.import_module(f"{package}.image_processing_pil_{family}")
    sys.modules[replaced := f"{package}.image_processing_{family}"] = for_pillow
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[replaced]
