"""Epochs of varying lengths, against Trainer's recorded batches and against full simulation."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import zsim
from zsim.analysis.sweep import Runner
from zsim.engine.folding import Folding
from zsim.engine.run import run
from zsim.frameworks.registry import framework_of
from zsim.job.job import split_into_stages
from zsim.parallel.schedules import Pipeline
from zsim.parallel.uneven import pipeline_costs
from zsim.planner.question import Question
from zsim.planner.search import search
from zsim.result.timing import step_window
from zsim.training.interpreter import Interpreter

DATA = Path(__file__).parents[1] / "data/lengths"
RECORDED = json.loads((DATA / "batches.json").read_text())
TINY = {"layers": 2, "hidden": 256, "heads": 4, "kv_heads": 2, "vocab": 1000}
LOG_NORMAL = {"median": 400, "p90": 1400}


def scenario(ranks=4, sharding="ddp", model=TINY, training=None, **data):
    usual = {"sequence_length": 4096, "micro_batch": 2, "accumulation": 3, "attention": "flash2"}
    return {
        "model": model,
        "cluster": {"ranks": ranks},
        "training": usual | (training or {}),
        "sharding": sharding,
        "data": {"lengths": LOG_NORMAL, "samples": 960} | data,
    }


def epoch_of_file(folder, lengths, ranks=1, training=None, **data):
    (folder / "l.txt").write_text("\n".join(map(str, lengths)))
    data |= {"lengths": folder / "l.txt", "samples": None}
    return zsim.simulate(scenario(ranks, training=training, **data)).epoch


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["id"])
def test_batches_are_the_trainers(case):
    training = {key: case[key] for key in ("sequence_length", "micro_batch", "accumulation")}
    data = {key: case[key] for key in ("batching", "grouped")}
    data |= {"lengths": DATA / f"{Path(case['lengths']).name}.gz", "samples": None}
    seen, spread = case["observed"], case["spread"]
    for sharding, meeting in (("ddp", "step"), ("fsdp", "micro_batch")):
        epoch = zsim.simulate(scenario(case["ranks"], sharding, TINY, training, **data)).epoch
        assert (epoch["steps"], epoch["real_tokens"]) == (seen["steps"], seen["real_tokens"])
        names = {key: key for key in ("computed_tokens", "largest_micro_batch_tokens")}
        for key, name in (names | {"slowest_tokens": f"slowest_tokens_per_{meeting}"}).items():
            assert epoch[key] == pytest.approx(seen[name], rel=0.001, abs=1.5 * spread[name])


def drawn_passes(part, tokens):
    """Return three steps of one rank, whose micro-batches have so many tokens each."""
    trainer = Interpreter(framework_of(part.settings).build_hooks(part))
    lengths = (tokens // part.batches.sequences).tolist()
    trainer.actions = [
        a._replace(batch=a.batch._replace(length=lengths[a.batch.number])) for a in trainer.actions
    ]
    trainer.out.begin(0, "init")
    trainer.hooks.start()
    for _ in range(3):
        trainer.write_step()
    return trainer.out.finish()


def drawn_step_seconds(job, tokens):
    """Simulate a step in which each rank has a program of its own, with its own micro-batches."""
    program = []
    for rank, own in enumerate(tokens.T):
        mask = np.arange(job.cluster.ranks) == rank
        program += (replace(p, ranks=mask) for p in drawn_passes(*split_into_stages(job), own))
    start, end = step_window(run(tuple(program), job.cluster, fold=False, replay=False), 3)
    return end - start


@pytest.mark.parametrize(
    "sharding", ["ddp", "fsdp", {"framework": "deepspeed", "stage": 2}], ids=str
)
def test_the_shortcut_agrees_with_full_simulation_of_drawn_steps(sharding, monkeypatch):
    model = {"layers": 2, "hidden": 2048, "heads": 16, "vocab": 32000}
    outcome = zsim.simulate(scenario(4, sharding, model, samples=24))._outcome
    steps = outcome.job.batches.tokens  # Each of the 16 shuffles has one step.
    shortcut, typical = outcome.step_time, outcome.typical.step_time
    # Programs that differ have their collectives matched in order, as those of two stages do.
    monkeypatch.setattr(Folding, "crosses_stages", lambda *_: True)
    full = np.mean([drawn_step_seconds(outcome.job, step) for step in steps])
    assert shortcut == pytest.approx(full, rel=0.03)
    assert typical < 0.85 * full  # So the waiting is what was checked.


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_straggler_slows_only_its_own_samples(sharding, monkeypatch):
    model = {"layers": 2, "hidden": 2048, "heads": 16, "vocab": 32000}
    stated = zsim.load(scenario(4, sharding, model, samples=24))
    # In the full simulation, a step counts from when rank 0 starts it, so that must be the last.
    outcome = zsim.simulate(stated.replace({"cluster.stragglers": {0: 2}}))._outcome
    shortcut = outcome.step_time
    monkeypatch.setattr(Folding, "crosses_stages", lambda *_: True)
    full = np.mean([drawn_step_seconds(outcome.job, step) for step in outcome.job.batches.tokens])
    assert shortcut == pytest.approx(full, rel=0.03)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_a_pipeline_stalls_as_in_full_simulation(schedule):
    model = {"layers": 8, "hidden": 4096, "heads": 32, "vocab": 1000}
    stated = scenario(4, "generic", model, {"accumulation": 8}, samples=16)
    outcome = zsim.simulate(stated | {"parallel": {"pipeline": 4, "schedule": schedule}})._outcome
    job, times = outcome.job, []
    for step in job.batches.tokens:
        program = [p for part in split_into_stages(job) for p in drawn_passes(part, step[:, 0])]
        start, end = step_window(run(tuple(program), job.cluster), 3)
        times.append(end - start)
    assert outcome.step_time == pytest.approx(np.mean(times), rel=0.03)
    assert outcome.typical.step_time < 0.85 * np.mean(times)


@pytest.mark.parametrize(
    ("schedule", "chunks"),
    [("1f1b", 2), ("zero-bubble", 1), ("zero-bubble-v", 2), ("dualpipe-v", 2)],
)
def test_only_unequal_micro_batches_stall_a_pipeline(schedule, chunks):
    pipeline = Pipeline(8, 4, chunks, schedule, 4, (1,) * 4 * chunks, overlaps_messages=True)
    equal, unequal = pipeline_costs(pipeline, np.array([[2.0] * 8, [1, 1, 1, 9, 1, 1, 1, 1]]).T)
    assert equal == pytest.approx(16)
    assert unequal > 20


def test_equal_lengths_are_the_job_at_that_length():
    varying = zsim.simulate(scenario(lengths={"mean": 512, "max": 512}))
    plain = zsim.simulate(scenario(training={"sequence_length": 512}, lengths=None))
    assert varying.step_time == pytest.approx(plain.step_time)
    assert varying.ranks.equals(plain.ranks)
    assert (varying.epoch["waiting_seconds"], plain.epoch) == (pytest.approx(0, abs=1e-9), None)


def test_padding_to_a_multiple_and_dropping(tmp_path):
    lengths, training = [10, 70, 130, 5000, 20], {"micro_batch": 1}
    epoch = epoch_of_file(tmp_path, lengths, 1, training, pad_multiple=64, drop_long=True)
    assert (epoch["real_tokens"], epoch["computed_tokens"]) == (230, 64 + 128 + 192 + 64)
    assert epoch_of_file(tmp_path, [100] * 9, 2, drop_last=True)["real_tokens"] == 800
    assert epoch_of_file(tmp_path, [100] * 9, 2)["computed_tokens"] == 1200


def test_padding_gives_sdpa_a_dense_mask_and_repeated_keys():
    def saved(attention):
        rows = zsim.simulate(scenario(training={"attention": attention}, batching="pad-full"))
        return rows.operators.saved_bytes.sum()

    masks, repeats = 2 * 4096**2 * 2, 2 * (2 * 4096) * 128 * 2
    assert saved("flash") - saved("flash2") == TINY["layers"] * (masks + repeats)


def test_each_gain_is_what_its_change_gives():
    job = scenario(sharding="fsdp", model=TINY | {"hidden": 4096}, training={"attention": "flash"})
    result = zsim.simulate(job)
    assert {next(iter(gain["change"].items())) for gain in result.batching} == {
        ("data.grouped", True),
        ("data.batching", "padding-free"),
        ("data.batching", "pack"),
    }
    for gain in result.batching:
        changed = zsim.simulate(zsim.load(job, gain["change"])).epoch
        assert changed["seconds"] == gain["epoch_seconds"] < result.epoch["seconds"]


def test_the_step_parts_add_up_and_the_plots_are_drawn():
    result = zsim.simulate(scenario(training={"sequence_length": 1024}))
    figures = result.to_dict(advice=False)
    parts = sum(figures[part] for part in ("compute", "exposed_communication", "waiting"))
    assert parts == pytest.approx(result.step_time)
    assert figures["tokens_per_second"] * result.epoch["seconds"] == pytest.approx(
        result.epoch["real_tokens"]
    )
    assert "limit: 1,024" in [t.get_text() for t in result.plot_lengths().get_legend().get_texts()]
    assert any("padding" in text.get_text() for text in result.plot_epoch().texts)
    with pytest.raises(zsim.ScenarioError, match="needs the samples' lengths"):
        zsim.simulate(scenario(lengths=None)).plot_epoch()


def test_an_evaluation_at_the_limit_is_in_doubt_where_samples_are_shorter():
    job = scenario(lengths={"mean": 100}, training={"sequence_length": 2**20}) | {"evaluation": {}}
    assert zsim.simulate(job).verdict == "unknown"
    assert zsim.simulate(zsim.load(job, {"evaluation.sequence_length": 1024})).verdict == "fits"


def test_a_plan_is_the_exhaustive_winner_and_packs_only_when_asked():
    job = scenario(2, "fsdp", TINY | {"hidden": 2048}, {"accumulation": 2})
    pins = {"pin": ["parallel", "training.recompute", "sharding.framework"], "jobs": 1}
    found, everything = (zsim.plan(job, exhaustive=each, **pins) for each in (False, True))
    assert found.epoch_seconds[0] == pytest.approx(everything.epoch_seconds[0])
    packed = zsim.plan(job, vary={"data.batching": ["pad", "pack"]}, **pins)
    assert packed["data.batching"][0] == "pack"
    assert packed.step_time[0] > found.step_time[0]


def test_a_plan_that_is_too_slow_is_not_tried_again_with_recomputation(monkeypatch):
    job = scenario(2, "fsdp", TINY | {"hidden": 2048}, {"accumulation": 2}, lengths={"mean": 4096})
    job["cluster"]["intra_node"] = {"bandwidth": "10 GB/s"}  # The bounds leave most of it out.
    vary = {"sharding.framework": ["fsdp"], "training.micro_batch": [1, 2]}
    question = Question(vary, ["parallel", "sharding.shard_group"], listed=1)
    found = search(zsim.load(job), Runner(1), question)
    monkeypatch.setattr("zsim.planner.explore._SHIFTED_OVERLAP", 0)
    unpruned = search(zsim.load(job), Runner(1), question)
    assert found.fitting[0][1] == unpruned.fitting[0][1]
    assert len(found.tried) < len(unpruned.tried)


def test_a_stream_loses_no_token_and_needs_no_mask():
    stream = {"lengths": {"median": 6144, "p90": 6144}, "batching": "pack", "packing": "stream"}
    streamed = zsim.simulate(scenario(training={"attention": "flash"}, **stream))
    plain = zsim.simulate(scenario(training={"attention": "flash"}, lengths=None))
    assert streamed.epoch["real_tokens"] == streamed.epoch["computed_tokens"] == 960 * 6144
    assert streamed.step_time == pytest.approx(plain.step_time)


@pytest.mark.parametrize("images", [1, "fill"])
def test_a_padding_free_row_has_the_images_of_all_its_samples(images):
    def tower_flops(batching):
        training = {"inputs": {"image": [3, 448, 448], "images": images}}
        job = scenario(1, "ddp", "qwen2.5-vl-3b", training, lengths={"mean": 512, "max": 512})
        rows = zsim.simulate(zsim.load(job, {"data.batching": batching})).operators
        return rows[rows.module.str.contains("visual")].flops.sum()

    assert tower_flops("padding-free") == tower_flops("pad") > 0
