"""The flat parameters: which tensors each wrapped module joins into one vector."""

from collections import Counter
from typing import NamedTuple

from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.model.tensors import Module, Segment, Tensor, Tensors
from zsim.scenario.options import KEY


class Flats(NamedTuple):
    root: Tensors
    inner: dict[Segment | Module, Tensors]
    """Of each block, and of each trained module that cannot lie beside frozen ones."""

    @property
    def all(self) -> tuple[Tensors, ...]:
        return (self.root, *self.inner.values())


def flats_of(job: Job) -> Flats:
    """Each in module order. The root takes the ends, and what several segments share."""
    model = job.model
    place = {tensor: number for number, tensor in enumerate(model.tensors)}
    uses = Counter(t for module in model.modules for t in module.tensors)
    inner: dict[Segment | Module, Tensors] = {}
    wrapped: set[Tensor] = set()

    def wrap(owner: Segment | Module) -> None:
        own = [t for t in owner.tensors if uses[t] == 1 and t not in wrapped]
        if own:
            inner[owner] = tuple(sorted(own, key=place.__getitem__))
            wrapped.update(own)

    if _wraps_trained_modules(job):
        for module in (m for m in model.modules if all(t.trainable for t in m.tensors)):
            wrap(module)
    for block in (segment for segment in model.segments if segment.is_block):
        wrap(block)
    flats = Flats(tuple(t for t in model.tensors if t not in wrapped), inner)
    _check_uniform(job, flats)
    return flats


def _wraps_trained_modules(job: Job) -> bool:
    """PEFT's policy, which the Trainer sets for adapters."""
    frozen = job.model.frozen
    if not frozen or not job.options.use_orig_params:
        return bool(frozen)
    trained = job.precision.master or job.precision.parameter
    other_dtype = any(t.dtype and job.precision.dtype_of(t) != trained for t in frozen)
    return other_dtype or any(t.is_adapter for t in job.model.trainable)


def _check_uniform(job: Job, flats: Flats) -> None:
    for flat in () if job.options.use_orig_params else flats.all:
        named = {t.trainable: t.name for t in flat}
        if len(named) > 1:
            message = (
                f"{named[True]!r} is trained and {named[False]!r} is frozen, and they share a "
                "flat parameter; set this to true"
            )
            raise ScenarioError(message, f"{KEY}.use_orig_params")
