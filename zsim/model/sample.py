"""What a model is fed, which a trace must know before it begins."""

from typing import Annotated, NamedTuple

from pydantic import Field

from zsim.schema import Count, Section

USUAL_SEQUENCE_LENGTH = 2048


class Inputs(Section):
    image: Annotated[tuple[Count, ...], Field(min_length=3, max_length=4)] | None = None
    """One sample's channels, height and width, after its frames if it is a video."""
    audio: Annotated[tuple[Count, ...], Field(min_length=1, max_length=2)] | None = None
    """One sample's mel bins and frames, or the length of its waveform."""
    decoder_length: Count | None = None
    """An encoder-decoder's target tokens; the default is `sequence_length`, or its maximum."""

    @property
    def given(self) -> list[str]:
        return [name for name, value in self if value is not None]


class Sample(NamedTuple):
    """The fields are those of the scenario's `training`."""

    sequence_length: int | None = None
    micro_batch: int = 1
    inputs: Inputs = Inputs()
    unfused: bool = False
    """Whether attention stores its scores."""
