"""Reads from storage have a bandwidth of their own."""

import pytest

import zsim


def rates(storage: dict[str, str]) -> dict[tuple[str, str], float]:
    """Return the rate of each read and write of one rank that has the storage to itself."""
    scenario = {
        "model": {"params": [{"name": "weight", "shape": [1000, 1000]}]},
        "cluster": {"ranks": 1, "storage": storage},
        "sharding": {"framework": "fsdp"},
        "checkpoint": {"export": "offline", "start": "every-rank", "resume": "host"},
    }
    spans = zsim.simulate(zsim.load(scenario)).timeline
    copies = spans[spans.name.isin(["read", "write"])]
    return {(s.phase, s.name): s.bytes / (s.end - s.start) for s in copies.itertuples()}


@pytest.mark.parametrize(("stated", "read"), [({}, 1e6), ({"read_bandwidth": "4 MB/s"}, 4e6)])
def test_every_read_and_no_write_has_the_read_bandwidth(stated, read):
    found = rates({"bandwidth": "1 MB/s"} | stated)
    assert sum(name == "read" for _, name in found) == 3
    assert found == pytest.approx({key: read if key[1] == "read" else 1e6 for key in found})
