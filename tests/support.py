"""Builders and recordings that several test modules use."""

import gzip
import json
from functools import cache
from pathlib import Path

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
