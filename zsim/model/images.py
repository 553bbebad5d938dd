"""How a vision-language model turns images into tokens, and which of its parts does what."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from zsim.io.errors import ScenarioError, counted
from zsim.model.workload import Inputs

Part = Literal["tower", "projector", "language"]
FILL = "fill"
"""As `images`, this stands for as many as a sequence holds."""
_TOWER = re.compile(r"(?<![^.])(visual|vision_(tower|model|encoder)|audio_tower)(?![^.])")
_PROJECTOR = re.compile(
    r"(?<![^.])(merger|deepstack_merger_list|multi_modal_projector|embed_(vision|audio)|connector)"
    r"(?![^.])"
)
_USUAL_SIDE, _MOST_CHANNELS = 448, 4
_UNTILED = ("gemma3", "llava", "mllama", "paligemma", "vipllava")
"""These processors make as much of any image. Others with a fixed side cut a large one up."""


def part_of(name: str) -> Part:
    """Return the part of a vision-language model that a tensor or a module belongs to."""
    return (
        "projector" if _PROJECTOR.search(name) else "tower" if _TOWER.search(name) else "language"
    )


@dataclass(frozen=True)
class Patching:
    """A tower cuts an image into square patches, and merges squares of those into tokens."""

    patch: int
    """This is a patch's side in pixels."""
    merge: int = 1
    """So many patches along each side become one token."""
    frames: int = 1
    """So many frames of a video share a patch. A still image is repeated as often."""
    side: int | None = None
    """If set, every image is resized to a square with this side."""
    is_tiled: bool = False
    """If true, a processor may make several such squares of one image."""
    is_attended: bool = False
    """If true, the text cross-attends to an image, which takes only one of its tokens."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Patching | None":
        """Return the patching in a config whose defaults are filled in, if it has a tower."""
        vision = config.get("vision_config") or {}
        patch, side = (_first(vision.get(key)) for key in ("patch_size", "image_size"))
        if not patch or not config.get("text_config"):
            return None
        both = {**config, **vision}
        if merge := both.get("spatial_merge_size") or both.get("pooling_kernel_size"):
            return cls(patch, merge, vision.get("temporal_patch_size") or 1)
        merge = both.get("scale_factor") or both.get("downsample_factor")
        merge = merge or round(1 / (both.get("pixel_shuffle_ratio") or 1))
        if side and (tokens := both.get("mm_tokens_per_image") or both.get("image_seq_length")):
            merge = side // patch // math.isqrt(tokens)
        is_tiled = bool(side) and config.get("model_type") not in _UNTILED
        is_attended = bool(config["text_config"].get("cross_attention_layers"))
        return cls(patch, max(merge, 1), side=side, is_tiled=is_tiled, is_attended=is_attended)

    def grid(self, inputs: Inputs) -> tuple[int, int]:
        """Return an image's patches, down and across. Processors round to whole tokens."""
        if self.side:
            return self.side // self.patch, self.side // self.patch
        sides = inputs.image[-2:] if inputs.image else (_USUAL_SIDE, _USUAL_SIDE)
        down, across = (max(1, round(side / self.patch / self.merge)) for side in sides)
        return down * self.merge, across * self.merge

    def pictures(self, inputs: Inputs) -> int:
        """Return how many grids one sequence has: its images, or its videos' groups of frames."""
        frames = inputs.image[0] if inputs.image and len(inputs.image) == 4 else 1
        return (inputs.images if isinstance(inputs.images, int) else 1) * -(-frames // self.frames)

    def tokens(self, inputs: Inputs) -> int:
        """Return the tokens that one grid takes of a sequence."""
        return 1 if self.is_attended else math.prod(self.grid(inputs)) // self.merge**2

    def stated_tokens(self, inputs: Inputs) -> int:
        """Return the tokens of one sequence's images, or 0 if they are assumed or fill it."""
        is_stated = (inputs.image or inputs.images) and inputs.images != FILL
        return self.pictures(inputs) * self.tokens(inputs) if is_stated else 0

    def is_settled_by(self, inputs: Inputs) -> bool:
        """Return whether the inputs say how much the tower gets."""
        if inputs.images in (0, FILL):
            return True
        if self.is_tiled:
            return bool(inputs.image and inputs.image[-2:] == (self.side, self.side))
        return bool(inputs.image or (inputs.images and self.side))

    def check(self, inputs: Inputs, length: int) -> None:
        """Raise a `ScenarioError` if the stated images make no sense, or fit no sequence."""
        if inputs.image and inputs.image[-3] > _MOST_CHANNELS:
            message = "the channels come before the height and the width, as in [3, 448, 448]"
            raise ScenarioError(message, "training.inputs.image")
        if self.is_attended and inputs.images == FILL:
            message = "this model's images fill no sequence, so give their number"
            raise ScenarioError(message, "training.inputs.images")
        if (tokens := self.stated_tokens(inputs)) > length:
            images = counted(self.pictures(inputs), "image")
            message = f"this is less than the {tokens:,} tokens of {images}"
            raise ScenarioError(message, "training.sequence_length")

    def within(self, inputs: Inputs, length: int) -> Inputs:
        """Return the images that a sequence so long has, with their number.

        Images that fill it shrink until they fit. Any others that do not fit are left out.
        """
        one = inputs.model_copy(update={"images": 1})
        grids, tokens = self.pictures(one), self.tokens(one)
        if inputs.images != FILL or self.side or length < grids:
            most = length // (grids * tokens)
            wanted = (
                most if inputs.images == FILL else 1 if inputs.images is None else inputs.images
            )
            return inputs.model_copy(update={"images": min(int(wanted), most)})
        images = min(-(-length // (grids * tokens)), length // grids)
        if (each := length // (images * grids)) != tokens:
            down, pixels = math.isqrt(each), self.patch * self.merge
            image = *(inputs.image or (3, 0, 0))[:-2], down * pixels, each // down * pixels
            inputs = inputs.model_copy(update={"image": image})
        return inputs.model_copy(update={"images": images})


def _first(size: Any) -> Any:
    return size[0] if isinstance(size, list | tuple) else size
