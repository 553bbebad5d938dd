"""What forward is called with: a user's own sample, or a batch made up for a Hugging Face model."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError, Untraceable
from zsim.model.images import Patching
from zsim.model.tracing.capture import Arguments, ForwardInputs
from zsim.model.tracing.derivatives import tensors_in
from zsim.model.workload import USUAL_SEQUENCE_LENGTH, SampleBatch

_USUAL_SIDE, _USUAL_WAVEFORM = 224, 160_000
_LABEL_PER_SAMPLE = (
    *("ForSequenceClassification", "ForImageClassification", "ForAudioClassification"),
    "ForVideoClassification",
)
_LABEL_PER_TOKEN = (
    *("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification", "ForPreTraining"),
    *("ForConditionalGeneration", "EncoderDecoderModel"),
)
"""transformers ends a class's name with its task."""
_ORDINARY_TOKEN = 5


def own_feed(sample: Any) -> tuple[ForwardInputs, int]:
    """Return inputs like a user's sample, and its micro-batch: its first tensor's length."""
    if isinstance(sample, Mapping):
        given: Arguments = (), dict(sample)
    else:
        given = tuple(sample) if isinstance(sample, tuple | list) else (sample,), {}
    tensors = [tensor for tensor in tensors_in(given) if tensor.ndim]
    if not tensors or not len(tensors[0]):
        message = "this must be forward's input, batch first: a tensor, or a tuple or dict with one"
        raise ScenarioError(message, "sample")
    own = len(tensors[0])

    def arguments(micro_batch: int) -> Any:
        def resized(tensor: Any) -> Any:
            is_batched = tensor.ndim and len(tensor) == own
            shape = (micro_batch, *tensor.shape[1:]) if is_batched else tensor.shape
            return torch.empty(shape, dtype=tensor.dtype, device="meta")

        return tree_map_only(torch.Tensor, resized, given)

    first = tensors[0]
    takes_tokens = first.ndim == 2 and not first.is_floating_point()
    return ForwardInputs(arguments, first.shape[1] if takes_tokens else None), own


def _tokens(rows: int, length: int) -> Any:
    return torch.full((rows, length), _ORDINARY_TOKEN)


class HuggingFaceBatch:
    """This makes up unpadded inputs for a transformers model, with labels for its own loss."""

    def __init__(self, model: Any, sample: SampleBatch) -> None:
        self.config, self.task = model.config, type(model).__name__
        self.takes = inspect.signature(model.forward).parameters
        self.main, self.inputs = model.main_input_name, sample.inputs
        self.stated_length, self.assumed = sample.sequence_length, dict[str, Any]()
        self.guessed: list[str] = []
        """The config does not fix the sizes of these inputs."""
        text = self.config.get_text_config()
        keys = "max_target_positions", "max_position_embeddings"
        limits = (getattr(text, key, None) for key in keys)
        longest = next((limit for limit in limits if limit and limit > 0), USUAL_SEQUENCE_LENGTH)
        self.length = sample.sequence_length or min(longest, USUAL_SEQUENCE_LENGTH)
        if self.task.endswith("ForSequenceClassification") and text.pad_token_id is None:
            text.pad_token_id = 0  # A decoder needs one to find each sample's last token.
        encodes_other = self.main != "input_ids" and self.config.is_encoder_decoder
        self.has_text = "input_ids" in self.takes and not encodes_other
        has_marker = getattr(self.config, "image_token_id", None) is not None
        self.patching = Patching.of(self.config.to_dict()) if has_marker and self.has_text else None
        """If set, images take the place of some of the text's tokens."""
        if self.patching:
            self.patching.check(self.inputs, self.length)
            self.inputs = self.patching.within(self.inputs, self.length)
        self.image, self.audio = None if self.patching else self._image(), self._audio()
        self.decoder_length = None
        if self.config.is_encoder_decoder and "decoder_input_ids" in self.takes:
            usual = self.length if self.has_text else min(self.length, longest)
            self.decoder_length = self._stated("decoder_length", usual)
        taken = ("image", "images") if self.patching or self.inputs.images == 0 else ()
        for key in self.inputs.given:
            if key not in taken and getattr(self, key, None) is None:
                raise ScenarioError(f"{self.task} takes no such input", f"training.inputs.{key}")

    def feed(self) -> ForwardInputs:
        """Return the inputs, or raise `Untraceable` if the model takes no text, image or audio."""
        if not (self.has_text or self.image or self.audio):
            raise Untraceable(f"zsim cannot make up {self.main} for {self.task}")
        notes, gaps = [], []
        for key, usual in self.assumed.items():
            if key in self.guessed:
                setting, reason = f"training.inputs.{key}", f"the {key} is taken to be {usual}"
                gaps.append(Gap(key=setting, reason=reason, memory="either", settled_by=(setting,)))
            else:
                notes.append(f"training.inputs is taken to have {key}: {usual}.")
        if self.stated_length and not self.has_text:
            notes.append(f"{self.task} reads no text, so sequence_length only counts its tokens.")
        length = self.length if self.has_text else self.stated_length
        return ForwardInputs(self._arguments, length, tuple(notes), tuple(gaps))

    def _stated(self, key: str, usual: Any) -> Any:
        if (stated := getattr(self.inputs, key)) is None:
            self.assumed[key] = usual
        return stated or usual

    def _image(self) -> Any:
        if "pixel_values" not in self.takes:
            return None
        encoder = getattr(self.config, "encoder", self.config)
        vision = getattr(self.config, "vision_config", None) or encoder
        if not (size := getattr(vision, "image_size", None)):
            size = _USUAL_SIDE
            self.guessed.append("image")
        sides = [size, size] if isinstance(size, int) else list(size)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        return self._stated("image", [*frames, getattr(vision, "num_channels", 3), *sides])

    def _audio(self) -> Any:
        if "input_values" in self.takes and not hasattr(self.config, "num_mel_bins"):
            self.guessed.append("audio")
            return self._stated("audio", [_USUAL_WAVEFORM])
        if self.main == "input_features" and hasattr(self.config, "max_source_positions"):
            frames = 2 * self.config.max_source_positions
            return self._stated("audio", [self.config.num_mel_bins, frames])
        takes_audio = self.takes.keys() & {"input_features", "input_values"}
        return self.inputs.audio if takes_audio else None

    def _arguments(self, rows: int) -> Arguments:
        named: dict[str, Any] = {}
        if self.has_text:
            named["input_ids"] = _tokens(rows, self.length)
        if self.patching:
            named |= self._text_with_images(rows, self.patching)
        if self.image:
            named["pixel_values"] = torch.empty(rows, *self.image, device="meta")
        if self.audio:
            key = "input_features" if "input_features" in self.takes else "input_values"
            named[key] = torch.empty(rows, *self.audio, device="meta")
        named |= self._labels(rows)
        if "return_loss" in self.takes:
            named["return_loss"] = True
        if "use_cache" in self.takes or hasattr(self.config.get_text_config(), "use_cache"):
            named["use_cache"] = False
        return (), dict(sorted(named.items()))

    def _labels(self, rows: int) -> dict[str, Any]:
        named = {}
        if self.task.endswith(_LABEL_PER_SAMPLE):
            named["labels"] = torch.zeros(rows, dtype=torch.long)
        elif self.task.endswith(_LABEL_PER_TOKEN) and (self.has_text or self.decoder_length):
            named["labels"] = _tokens(rows, self.decoder_length or self.length)
        elif self.decoder_length:
            named["decoder_input_ids"] = _tokens(rows, self.decoder_length)
        for key in self.takes.keys() & {"next_sentence_label", "start_positions", "end_positions"}:
            named[key] = torch.zeros(rows, dtype=torch.long)
        return named

    def _text_with_images(self, rows: int, patching: Patching) -> dict[str, Any]:
        """Each sequence begins with its images, which a token of text parts if there is room."""
        images, tokens = patching.pictures(self.inputs), patching.tokens(self.inputs)
        stride = min(tokens + 1, self.length // max(images, 1))
        ids = _tokens(rows, self.length)
        for end in range(stride, images * stride + 1, stride):
            ids[:, end - tokens : end] = self.config.image_token_id
        kinds = (ids == self.config.image_token_id).long()
        if stride == tokens and "image_grid_thw" in self.takes:
            kinds.zero_()  # Images that touch would get one's positions. Text's have that shape.
        named = {"input_ids": ids, "token_type_ids": kinds, "mm_token_type_ids": kinds.clone()}
        named |= self._pixels(rows, images, patching) if images else {}
        return {key: value for key, value in named.items() if key in self.takes}

    def _pixels(self, rows: int, images: int, patching: Patching) -> dict[str, Any]:
        """Lay out each sequence's images as the model's processor does, which `takes` tells."""
        (down, across), count = patching.grid(self.inputs), rows * images
        channels = self.inputs.image[-3] if self.inputs.image else 3
        patch, sides = channels * patching.patch**2, [n * patching.patch for n in (down, across)]
        empty, ones = partial(torch.empty, device="meta"), partial(torch.ones, dtype=torch.long)

        def each(value: list[Any]) -> Any:
            return torch.tensor([value] * count)

        if "image_grid_thw" in self.takes:  # The patches of all images lie end to end.
            pixels = empty(count * down * across, patch * patching.frames)
            return {"pixel_values": pixels, "image_grid_thw": each([1, down, across])}
        if self.takes.keys() & {"image_position_ids", "spatial_shapes"}:  # Each has a row of them.
            return {
                "pixel_values": empty(count, down * across, patch),
                "image_position_ids": each([[x, y] for y in range(down) for x in range(across)]),
                "spatial_shapes": each([down, across]),
                "pixel_attention_mask": ones(count, down * across),
            }
        if "aspect_ratio_ids" in self.takes:  # Every image is padded to all its tiles.
            tiles = self.config.vision_config.max_num_tiles
            return {
                "pixel_values": empty(rows, images, tiles, channels, *sides),
                "aspect_ratio_ids": ones(rows, images),
                "aspect_ratio_mask": ones(rows, images, tiles),
                "cross_attention_mask": ones(rows, self.length, images, tiles),
            }
        if "pixel_attention_mask" in self.takes:  # An image of zeros would be taken for padding.
            return {"pixel_values": torch.ones(()).expand(rows, images, channels, *sides)}
        if grids := getattr(self.config, "image_grid_pinpoints", None):  # Tiles follow the whole.
            from transformers.image_processing_utils import select_best_resolution

            tiles = 1 + math.prod(select_best_resolution(sides, grids)) // math.prod(sides)
            return {
                "pixel_values": empty(count, tiles, channels, *sides),
                "image_sizes": each(sides),
            }
        sizes = {} if patching.side else {"image_sizes": each(sides)}
        return sizes | {"pixel_values": empty(count, channels, *sides)}
