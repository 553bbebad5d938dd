"""Balance and exported maps of a job with several stages, and experts."""

import json

import pandas as pd
import pytest
from support import inventory, scenario

import zsim
from zsim.hardware.kernels import Gemm, kernel_seconds

MIXTURE = {"layers": 4, "hidden": 16, "heads": 4, "vocab": 64, "ffn": 32, "tied_embeddings": True}
MIXTURE |= {"experts": 4, "experts_per_token": 2}
MESH = {"tensor": 2, "pipeline": 2, "expert": 2}


def job(partition, model=MIXTURE, parallel=MESH, ranks=16):
    training = {"sequence_length": 16, "accumulation": 2, "steps": 2}
    sharding = {"partition": partition}
    return scenario(model, ranks, parallel=parallel, training=training, sharding=sharding)


@pytest.fixture
def exported(cli, saved, tmp_path):
    def export(data):
        path = tmp_path / "map.json"
        assert cli("partition", saved(data), "--strategy", "snake", "--export", path).status == 0
        return path

    return export


def test_every_stage_counts_in_the_balance():
    """Blocks of 12 h^2 + 2 h, one on the first stage and three on the last, over two ranks each."""
    model = {"layers": 4, "hidden": 16, "heads": 4, "vocab": 64}
    block, table = 12 * 16**2 + 2 * 16, 64 * 16
    first, last = table + block, 3 * block + 16 + table
    data = job("slice", model, {"pipeline": 2, "layers": [1, 3]}, 4)
    own = zsim.simulate(data).partitions.iloc[0]
    assert (own.busiest_rank, own.busiest_state_bytes) == (2, 12 * last / 2)
    assert own.state_imbalance == own.imbalance == pytest.approx(2 * last / (first + last))


@pytest.mark.parametrize("strategy", ["greedy", "round-robin"])
def test_a_row_is_what_the_job_holds_under_that_strategy(strategy):
    row = zsim.simulate(job("slice")).partitions.set_index("partition").loc[strategy]
    ranks = zsim.simulate(job(strategy)).ranks
    assert row.busiest_state_bytes == (ranks.master_bytes + ranks.moment_bytes).max()
    assert row.busiest_rank == ranks.owned_elements.idxmax()


@pytest.mark.parametrize("strategy", ["greedy", "slice"])
def test_an_exported_mesh_gives_the_same_owners(exported, strategy):
    path = exported(job(strategy))
    stored = json.loads(path.read_text())
    assert (stored["version"], [each["ranks"] for each in stored["maps"]]) == (2, [4, 4, 4, 4])
    again = zsim.simulate(job(str(path))).ownership
    assert again.equals(zsim.simulate(job(strategy)).ownership)


def test_a_job_with_one_map_still_writes_version_1(exported):
    path = exported(scenario(inventory(6, 4), 2, sharding={"partition": "greedy"}))
    assert path.read_text() == (
        '{"version": 1, "ranks": 2, "tensors": {\n  "p0.weight": 0,\n  "p1.weight": 1\n}}\n'
    )


def test_one_map_serves_every_stage_of_a_pipeline(exported):
    model = {"layers": 2, "hidden": 16, "heads": 4, "vocab": 64}
    path = exported(job("greedy", model, {}, 2))
    owners = zsim.simulate(job(str(path), model, {"pipeline": 2}, 4)).ownership
    stated = json.loads(path.read_text())["tensors"]
    assert dict(zip(owners.parameter, owners["rank"] % 2, strict=True)) == stated
    with pytest.raises(zsim.ScenarioError, match="is part of"):
        zsim.simulate(job(str(path), model, {"tensor": 2}, 4))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.update(version=3), "version"),
        (lambda file: file.update(version=1), "must be 2"),
        (lambda file: file["maps"].pop(), "has no owner"),
        (lambda file: file["maps"].append(file["maps"][3]), "in an earlier map too"),
        (lambda file: file["maps"][3].update(ranks=8), "is for 8 ranks"),
        (lambda file: file["maps"][3]["tensors"].update(typo=0), "unknown tensor 'typo'"),
    ],
)
def test_a_spoilt_file_is_refused(exported, spoil, words):
    path = exported(job("greedy"))
    spoil(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    with pytest.raises(zsim.ScenarioError, match=words):
        zsim.simulate(job(str(path)))


def test_muon_pays_for_the_whole_of_a_matrix_that_is_cut():
    """One block of h = 1024: qkv is 3h x h, the output h x h, and two are 4h x h."""
    h, model = 1024, {"layers": 1, "hidden": 1024, "heads": 4, "vocab": 64}
    data = job("greedy", model, {"tensor": 2}, 2)
    data["optimizer"] = {"name": "muon", "gather": "all-gather"}
    only_products = {"launch_seconds": 0, "memory_bandwidth": "1e9 TB/s"}
    data["cluster"]["device"] = {"peak_flops": 1e12, "matmul_efficiency": 1} | only_products
    result = zsim.simulate(data)
    gathers = result.collectives.query("step == 2 and phase == 'update' and op == 'all_gather'")
    assert gathers.query("axis == 'tensor'").bytes.sum() == 2 * 12 * h**2
    spans = result.timeline_of(0).query("step == 2 and name == 'orthogonalize'")
    # An iteration is X X^T, its square, and that times X, each on the whole matrix.
    shapes = [s for n in (3 * h, h, 4 * h, 4 * h) for s in ((h, h, n), (h, h, h), (h, n, h))]
    device = zsim.load(data).settings.cluster.build().device
    expected = 5 * sum(kernel_seconds(Gemm(*shape, "bf16"), device) for shape in shapes)
    assert (spans.end - spans.start).sum() == pytest.approx(expected)


def test_the_files_of_a_run_say_that_they_follow_one_rank_of_each_kind(cli, saved, tmp_path):
    run = cli("run", saved(job("slice")), "--out", tmp_path / "out")
    followed = pd.read_csv(tmp_path / "out/timeline.csv")["rank"].nunique()
    assert 2 <= followed < 16
    assert f"one rank of each kind: {followed} of 16" in run.err
