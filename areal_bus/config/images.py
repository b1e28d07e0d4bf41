"""The settings for models that read images."""

from pydantic import Field, PositiveFloat

from areal_bus.config.base import Arguments, Count, Section


class ImagesConfig(Section):
    max_mb: PositiveFloat = Field(default=20.0, le=50)
    """The largest image file that is accepted, in MB."""
    max_pixels: Count = 50_000_000
    """The most pixels that an accepted image has, before the model's processor resizes it."""
    processor: Arguments = Field(default_factory=dict)
    """Options for the model's image processor, such as `{do_image_splitting: false}`."""
    train_tower: bool = False
    """Whether to train the vision tower and its connector too. Otherwise only the language model learns."""
