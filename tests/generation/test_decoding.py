"""A replica's sizes follow from its config, and its decoding agrees with one token at a time."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import rl_fit
from zsim.generation.decoding import busiest_share, decode
from zsim.generation.replica import Replica
from zsim.hardware.presets import RL
from zsim.model.readers.sources import load_model
from zsim.scenario.cluster import ClusterSection


def replica_of(name, tensor=1):
    model = load_model(name, Path())
    return Replica(model, model.architecture, ClusterSection(ranks=16).build(), tensor)


@pytest.mark.parametrize(
    ("name", "tensor", "length", "expected"),
    [
        ("llama-3-8b", 1, 1, 2 * 32 * 8 * 128 * 2),
        ("llama-3-8b", 16, 1, 2 * 32 * 1 * 128 * 2),  # A head is never cut.
        ("deepseek-v2-lite", 4, 1, 27 * (512 + 64) * 2),  # Nor is the latent vector.
        ("gemma-2-2b", 1, 8192, 2 * 4 * 256 * 2 * (13 * 8192 + 13 * 4096)),
        # Every fourth layer attends. The others keep a state in fp32, and three inputs.
        ("qwen3-next-80b-a3b", 1, 1, 2 * 12 * 2 * 256 * 2 + 36 * (32 * 128**2 * 4 + 8192 * 3 * 2)),
        ("nemotron-nano-9b-v2", 2, 0, 27 * (128 * 80 * 128 * 4 + 12288 * 3 * 2) / 2),
    ],
)
def test_the_cache_of_a_sequence(name, tensor, length, expected):
    assert replica_of(name, tensor).cache_bytes(length) == expected


@pytest.mark.parametrize("slots", [1, 7, 100])
def test_decoding_by_finished_sequences_is_decoding_by_tokens(slots):
    replica, prompt = replica_of("llama-3-8b"), 50
    lengths = np.random.default_rng(0).integers(1, 60, 30)
    queue, running = lengths.tolist(), []
    seconds = replica.prefill_seconds(30 * prompt, prompt)
    while queue or running:
        while queue and len(running) < slots:
            running.append((0, queue.pop(0)))
        context = prompt + np.mean([made + 0.5 for made, _ in running])
        seconds += replica.token_seconds(len(running), context)
        running = [(made + 1, length) for made, length in running if made + 1 < length]
    found = decode(replica, lengths, prompt, slots)
    assert found.seconds == pytest.approx(seconds)
    assert found.running.max() == min(slots, 30)


def test_the_last_replica_has_its_share_and_the_longest_response():
    assert sorted(busiest_share(np.arange(1, 11), 4)) == [2, 6, 10]


def test_no_token_is_faster_than_reading_the_weights():
    assert replica_of("llama-3-8b").token_seconds(1, 1) > 2 * 7.5e9 / 3.35e12


def test_the_stored_constants_are_the_fit_of_the_published_token_times():
    rows = rl_fit.token_times()
    assert rl_fit.fit_decoding(rows)["decoding"] == pytest.approx(RL["decoding"], rel=0.02)
    assert np.median(np.abs(rl_fit.decoding_errors(rows, RL))) < 0.3
