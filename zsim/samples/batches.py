"""Draws an epoch's micro-batches as Trainer's samplers, accelerate and TRL's collator do."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError
from zsim.mesh import Counts
from zsim.samples.packing import packed_rows, streamed_rows
from zsim.scenario.data import DataSection

_MOST_SHUFFLES, _ENOUGH_ROWS = 16, 100_000
"""A small epoch is shuffled several times, so that its figures depend little on a seed."""
_MOST_STEPS_IN_A_WINDOW = 50
_PACKERS = {"separate": packed_rows, "joined": packed_rows, "stream": streamed_rows}


class Loader(NamedTuple):
    """This says how many rows make a step, and how long a row may be."""

    ranks: int
    """These are the ranks that read different samples."""
    micro_batch: int
    accumulation: int
    limit: int
    multiple: int = 1
    """Rows are padded to a multiple of this."""
    sorts_own: bool = False
    """Whether grouping sorts only what one rank has in one step, as it must in RL."""


class BatchShape(NamedTuple):
    """This is a micro-batch as the model sees it."""

    sequences: int
    length: int
    document_length: int | None
    """Where samples share a row, documents of this length give attention as much work."""


@dataclass(frozen=True, eq=False)
class Batches:
    """These are the micro-batches of one epoch, under one or more shuffles."""

    data: DataSection
    loader: Loader
    lengths: Counts
    """Each sample has so many tokens before it is cut or dropped."""
    kept: Counts
    """These are the lengths of the samples that are trained on."""
    rows: int
    """An epoch has so many samples, or packed rows."""
    real_tokens: int
    """This counts each sample once, after the cut."""
    tokens: Counts
    """These are the computed tokens, with padding, by shuffle, micro-batch and rank."""
    pairs: Counts | None
    """In padding-free micro-batches, these are the sums of their samples' squared lengths."""
    needs_mask: bool
    """Whether causality alone does not say what a token attends to."""
    bound: int = 0
    """Memory is sized for a micro-batch of so many tokens, even if none was drawn."""
    is_budgeted: bool = False
    """Whether a step's sequences are spread over its micro-batches by their tokens."""

    @property
    def steps(self) -> int:
        """Return the updates in an epoch, a short last one included."""
        return -(-len(self.tokens[0]) // self.loader.accumulation)

    @property
    def sequences(self) -> int:
        """Return the rows of a micro-batch."""
        return 1 if self.data.batching == "padding-free" else self.loader.micro_batch

    @cached_property
    def largest(self) -> int:
        """Return the tokens of the largest micro-batch of any shuffle."""
        return self.rounded(max(self.tokens.max(), self.bound))

    @cached_property
    def typical(self) -> int:
        """Return the tokens of the mean micro-batch."""
        return self.rounded(self.tokens.mean())

    @cached_property
    def attended(self) -> float:
        """Return the length of the sample, or joined row, that the mean token attends within."""
        if self.data.batching == "pack" and self.data.packing != "separate":
            return self.loader.limit
        return float(np.square(self.kept, dtype=float).sum() / self.kept.sum())

    def rounded(self, tokens: float) -> int:
        """Return the tokens of the smallest possible micro-batch that holds so many."""
        unit = self.sequences * self.loader.multiple
        return max(1, math.ceil(tokens / unit)) * unit

    def shape(self, tokens: int) -> BatchShape:
        """Return the shape of a micro-batch of so many tokens."""
        length, document = self.rounded(tokens) // self.sequences, None
        if self.data.batching == "pack" and self.data.packing == "separate":
            document = round(self.attended)
        elif self.pairs is not None:  # A long row is mostly one long sample.
            distance = np.abs(self.tokens - tokens)
            near = distance <= max(distance.min(), tokens // 8)
            share = (
                self.pairs[near].sum(dtype=float) / np.square(self.tokens[near], dtype=float).sum()
            )
            document = max(1, round(share * length))
        return BatchShape(self.sequences, length, document)


def draw_batches(lengths: Counts, data: DataSection, loader: Loader) -> Batches:
    """Return the micro-batches that the loader makes of these samples. The seed is fixed."""
    limit = loader.limit
    packing = data.packing if data.batching == "pack" else None
    if packing == "stream":
        kept = lengths
    else:
        kept = lengths[lengths <= limit] if data.drop_long else np.minimum(lengths, limit)
    if not len(kept):
        raise ScenarioError(f"every sample has more than {limit:,} tokens", "data.drop_long")
    rows = _PACKERS[packing](kept, limit) if packing else kept
    random, count = np.random.default_rng(0), min(_MOST_SHUFFLES, -(-_ENOUGH_ROWS // len(rows)))
    orders = (_ordered(random.permutation(rows), data, loader) for _ in range(count))
    drawn = np.stack([_dealt(order, data, loader) for order in orders])
    # NumPy reduces a short last axis slowly, so the rows of a micro-batch come first.
    drawn = np.ascontiguousarray(np.moveaxis(drawn, -1, 0))
    real, pairs = drawn.sum(axis=0), None
    if data.batching == "padding-free":
        tokens, pairs = _padded(real, loader), np.square(drawn).sum(axis=0)
    else:
        longest = limit if data.batching == "pad-full" else drawn.max(axis=0)
        tokens = np.count_nonzero(drawn, axis=0) * _padded(longest, loader)
    joins = (packing == "separate" and len(rows) < len(kept)) or (
        pairs is not None and loader.micro_batch > 1
    )
    real_tokens = round(real.sum() / count) if data.drop_last else int(kept.sum())
    needs_mask = joins or (packing != "stream" and bool((tokens > real).any()))
    return Batches(data, loader, lengths, kept, len(rows), real_tokens, tokens, pairs, needs_mask)


def _padded(length: Counts | int, loader: Loader) -> Counts:
    return np.asarray(length + -length % loader.multiple if loader.multiple > 1 else length)


def _ordered(rows: Counts, data: DataSection, loader: Loader) -> Counts:
    """Sort shuffled rows within windows, as `LengthGroupedSampler` does, if they are grouped."""
    if not data.grouped:
        return rows
    step = loader.micro_batch * loader.accumulation
    if loader.sorts_own:
        own = np.sort(rows.reshape(-1, loader.ranks, step))
        return own.reshape(*own.shape[:2], -1, loader.micro_batch).swapaxes(1, 2).ravel()
    window = step * max(1, min(len(rows) // (4 * step), _MOST_STEPS_IN_A_WINDOW))
    whole = len(rows) // window * window
    windows = -np.sort(-rows[:whole].reshape(-1, window)), -np.sort(-rows[whole:])
    rows = np.concatenate(windows, axis=None)
    longest = int(rows.argmax())  # It goes first, so that a job that cannot fit fails early.
    rows[[0, longest]] = rows[[longest, 0]]
    return rows


def _dealt(rows: Counts, data: DataSection, loader: Loader) -> Counts:
    """Return the rows' lengths by micro-batch, rank and row. A missing row has none."""
    each = loader.ranks * loader.micro_batch
    count = len(rows) // each if data.drop_last else -(-len(rows) // each)
    if not count:
        message = (
            f"{len(rows):,} rows do not fill a micro-batch on every rank, which takes {each:,}"
        )
        raise ScenarioError(message, "data.drop_last")
    dealt = np.resize(rows, count * each)  # accelerate evens the ranks out with the first rows.
    if loader.ranks == 1:
        dealt[len(rows) :] = 0
    return dealt.reshape(count, loader.ranks, loader.micro_batch)
