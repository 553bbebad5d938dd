"""What the screens claim: nothing that a reader would act on wrongly."""

import csv

import pytest
from support import SCENARIOS, scenario

import zsim


def answer(finished):
    """The screen's first paragraph, on one line."""
    return " ".join(finished.out.split("\n\n")[0].split())


def compare(cli, path, *axes):
    return cli(
        "compare",
        "--details",
        path,
        "--jobs",
        1,
        *(word for axis in axes for word in ("--vary", axis)),
    )


def test_compare_names_no_best_when_nothing_fits(cli, saved):
    path = saved(scenario("gpt2", 4, {"device": {"memory": "3 GiB"}}, sharding="ddp"))
    said = answer(compare(cli, path, "training.micro_batch=8,4"))
    assert said.startswith("out-of-memory: no run fits. The nearest is micro_batch 4: ")
    assert "tokens/s" not in said


def test_compare_recommends_neither_a_miss_nor_generic(cli, saved):
    path = saved(scenario("gpt2", 4, {"device": {"memory": "16 GiB"}}))
    axes = {"sharding.framework": ["generic", "torch-zero"], "training.micro_batch": [1, 64]}
    runs = zsim.compare(path, vary=axes, jobs=1).sort_values("tokens_per_second")
    assert runs.verdict.tolist() == ["fits", "fits", "out-of-memory", "out-of-memory"]
    assert runs["sharding.framework"].iloc[1] == "generic"
    shown = compare(cli, path, "sharding.framework=generic,torch-zero", "training.micro_batch=1,64")
    assert "can be launched is torch-zero, micro_batch 1: " in answer(shown)
    assert "generic, micro_batch 1 is faster" in answer(shown)
    assert "imbalance" in shown.out and "out-of-memory" in shown.out.split("\n\n")[1]


def test_compare_does_not_call_a_slower_run_better_for_fitting(cli, saved):
    tight = scenario("gpt2", 4, sharding="ddp")
    peak = zsim.simulate(tight).to_dict(advice=False)["peak_bytes"]
    tight["cluster"]["device"] = {"memory": peak + 1, "reserve": 0}
    slower = scenario("qwen2.5-0.5b", 4)
    runs = zsim.compare(tight, slower, jobs=1)
    assert runs.verdict.tolist() == ["tight", "fits"]
    assert runs.tokens_per_second[1] < runs.tokens_per_second[0]
    said = answer(
        cli("compare", "--details", saved(tight, "a.yaml"), saved(slower, "b.yaml"), "--jobs", 1)
    )
    assert f"fits at {runs.tokens_per_second[1]:,.0f} tokens/s, but it follows" in said
    assert "faster" not in said and "better" not in said


def test_a_split_model_is_not_called_whole_on_every_rank(cli, saved):
    said = cli("run", "--details", saved(scenario(parallel={"tensor": 4}))).out
    assert "the mesh splits the model" in said and "nothing is saved" not in said


def test_many_kinds_of_rank_are_listed_by_pipeline_stage(cli, saved):
    job = scenario("gpt2", 16, parallel={"pipeline": 4}, training={"accumulation": 4})
    shown = cli(
        "run", "--details", saved(job | {"sharding": {"stage": 1, "partition": "greedy"}})
    ).out
    rows = shown.partition("owned elements")[2].split("\n\n")[0].splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["0-3", "4-7", "8-11", "12-15"]


def test_compare_says_that_generic_cannot_be_launched(cli, saved):
    said = answer(compare(cli, saved(scenario()), "sharding.partition=greedy,slice"))
    assert "not software that you can launch" in said


def test_compare_of_one_run_hints_at_vary(cli, saved):
    assert "--vary" in answer(compare(cli, saved(scenario())))


def test_more_ranks_are_said_to_stop_helping_memory_only(cli):
    demo = SCENARIOS / "llama-3-8b-zero.yaml"
    at_16, at_32 = (zsim.simulate(zsim.load(demo, {"cluster.ranks": n})) for n in (16, 32))
    assert at_32.ranks.moment_bytes.max() == at_16.ranks.moment_bytes.max()
    said = " ".join(cli("run", "--details", demo).out.split())
    assert "past 16 ranks the busiest rank's optimizer state stops shrinking" in said


@pytest.mark.parametrize(
    ("memory", "second"),
    [(1.02, "The device is tight too: rank"), (0.99, "The host runs out too: node"), (2, None)],
)
def test_a_job_that_is_short_in_two_places_names_both(memory, second, cli, saved):
    def job(**cluster):
        return scenario("gpt2", 4, cluster, sharding="torch-zero")

    peak = zsim.simulate(job()).to_dict(advice=False)["peak_bytes"]
    device = {"memory": int(peak * memory), "reserve": 0, "fragmentation": 0.05}
    said = answer(
        cli("run", "--details", saved(job(device=device, host_memory="1 GiB", host_reserve=0)))
    )
    assert said.startswith("out-of-memory: ")
    assert second in said if second else " too: " not in said


def test_a_reshard_is_summed_by_rank_unless_all_moves_are_asked_for(cli, saved, tmp_path):
    path = saved(scenario(sharding="fsdp"))
    arguments = ("checkpoint", path, "--resume-on", 2, "--out", tmp_path / "out")
    assert cli(*arguments).status == 0
    assert not (tmp_path / "out/moves.csv").exists()
    with (tmp_path / "out/reshard.csv").open() as file:
        rows = list(csv.DictReader(file))
    # Two ranks take over from four; an element is an fp32 weight and two fp32 moments.
    half = zsim.simulate(path).parameters.elements.sum() * 12 // 2
    figures = ("new_rank", "bytes", "bytes_from_same_rank", "first_old_rank", "last_old_rank")
    assert [[int(row[key]) for key in figures] for row in rows] == [
        [0, half, half // 2, 0, 1],
        [1, half, 0, 2, 3],
    ]
    assert cli(*arguments, "--all-moves").status == 0
    assert (tmp_path / "out/moves.csv").exists()
    assert "--all-moves needs --out" in cli("checkpoint", path, "--all-moves").err


def test_a_note_is_given_once():
    job = scenario(ranks=8, parallel={"tensor": 2}, optimizer="muon", sharding="megatron")
    result = zsim.simulate(job)
    assert not result.partitions.empty
    assert sum("Muon orthogonalizes" in note for note in result.to_dict(advice=False)["notes"]) == 1


def test_a_timeout_of_years_is_called_none(cli, saved):
    def screen(timeout):
        path = saved(scenario("gpt2", 4, checkpoint={"timeout": timeout}))
        return " ".join(cli("run", "--details", path).out.split())

    assert "with no timeout" in screen("2080 d")
    assert "with a 30 min timeout" in screen("30 min")
