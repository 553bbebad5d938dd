"""Builders and recordings that several test modules use."""

import gzip
import json
from functools import cache
from pathlib import Path

import pandas as pd

import zsim
from zsim.simulation.phases import write_program
from zsim.simulation.prepare import prepare
from zsim.simulation.run import layouts_of

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
SCENARIOS = ROOT / "scenarios"
SMALL_MODEL = {"layers": 3, "hidden": 64, "heads": 4, "vocab": 1000, "tied_embeddings": True}


@cache
def recording(name):
    """A JSON file under tests/data, plain or gzipped."""
    raw = (DATA / name).read_bytes()
    return json.loads(gzip.decompress(raw) if name.endswith(".gz") else raw)


def scenario(model=SMALL_MODEL, ranks=4, cluster=None, **sections):
    return {"model": model, "cluster": {"ranks": ranks} | (cluster or {}), **sections}


def inventory(*shapes, frozen=()):
    """One module per shape; a bare number is a vector."""
    return {
        "params": [
            {
                "name": f"p{i}.weight",
                "shape": [s] if isinstance(s, int) else list(s),
                "requires_grad": i not in frozen,
            }
            for i, s in enumerate(shapes)
        ]
    }


def steady_collectives(result, smallest=9):
    """The steady step's collectives, without the scalar ones."""
    rows = result.collectives
    rows = rows[rows.phase.isin(["forward", "backward", "update"]) & (rows.bytes >= smallest)]
    return rows[rows.step == rows.step.max()]


def on_cpu(model, ranks, sharding, optimizer="adamw", **training):
    """As the recordings were made: one pool of memory, and next to no activations."""
    training = {"sequence_length": 2, "activation_memory": 0} | training
    return scenario(
        model, ranks, {"device": "cpu"}, sharding=sharding, training=training, optimizer=optimizer
    )


def calls_of(result):
    """The steady step's `(op, bytes, root)`."""
    rows = steady_collectives(result)
    roots = [None if root is pd.NA else root for root in rows.root]
    return list(zip(rows.op, rows.bytes, roots, strict=True))


def layout_of(data):
    return layouts_of(zsim.load(data))[0]


def written(data):
    """Every stage's layouts, and the program."""
    return write_program(prepare(zsim.load(data)))
