"""What a layout is refused or warned for, and that any accepted one runs and adds up."""

import re

import pytest
from generators import meshes
from hypothesis import Phase, given, settings
from support import SCENARIOS, scenario, steady_collectives

import zsim
from zsim.simulation.prepare import prepare

DENSE = {"layers": 8, "hidden": 96, "heads": 12, "kv_heads": 4, "ffn": 192, "vocab": 96}
EXPERTS = DENSE | {"experts": 4, "experts_per_token": 2, "gated_mlp": True}


def job(ranks, framework="megatron", model=DENSE, batches=8, options=None, **parallel):
    return scenario(
        model,
        ranks,
        parallel=parallel,
        training={"accumulation": batches, "sequence_length": 48, "steps": 2},
        sharding={"framework": framework, "options": options or {}},
    )


@pytest.mark.parametrize(
    ("data", "numbers", "nearest"),
    [
        (job(12, tensor=4, pipeline=2), "tensor 4 x pipeline 2 = 8", "parallel.tensor: 2"),
        (job(8, tensor=8), "8 ranks cannot split 12 attention heads", "parallel.tensor: 4"),
        (job(12, "fsdp", tensor=12), "4 key-value heads", "parallel.tensor: 4"),
        (job(4, pipeline=4, virtual_stages=2, batches=9), "9 leaves 1", "accumulation: 8"),
        (job(4, pipeline=4, virtual_stages=4), "cannot fill 16 chunks", "virtual_stages: 2"),
        (job(4, "fsdp", pipeline=4, batches=2), "at least 4", "accumulation: 4"),
        (
            job(4, "fsdp", pipeline=4, schedule="dualpipe-v", batches=4),
            "least 8",
            "accumulation: 8",
        ),
        (job(6, model=EXPERTS, expert=3), "4 experts", "parallel.expert: 2"),
        (job(5, context=5), "48 tokens into 10", "parallel.context: 1"),
    ],
)
def test_a_refusal_has_the_numbers_and_a_layout_that_works(data, numbers, nearest):
    with pytest.raises(zsim.ScenarioError, match=f"{numbers}.*{nearest}") as refusal:
        zsim.simulate(data)
    for section, key, value in re.findall(r"(\w+)\.(\w+): (\d+)", refusal.value.message):
        prepare(zsim.load(data | {section: data[section] | {key: int(value)}}))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (job(4, "ddp", tensor=2), "ddp has no tensor parallelism"),
        (job(4, "deepspeed", context=2, context_exchange="ring"), "only all-to-all"),
        (job(4, pipeline=2, schedule="gpipe"), "only 1f1b"),
        (job(4, tensor=2, options={"tensor_model_parallel_size": 4}), "is 2 here, but .* 4"),
        (job(4, pipeline=2, layers=[3, 4]), "8 blocks, and has 2 that add up to 7"),
        (job(4, pipeline=2, layers=4), "must list the blocks of each chunk"),
        (job(4, pipeline=4, layers=[4, 0, 2, 2]), "only the first and the last"),
        (job(4, model={"parameters": 1e6}, tensor=2), "needs the model's architecture"),
    ],
)
def test_other_refusals(data, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(data)


@pytest.mark.parametrize("framework", ["generic", "ddp", "torch-zero", "fsdp", "deepspeed"])
def test_degrees_of_one_change_nothing(framework):
    ones = dict.fromkeys(("tensor", "context", "pipeline", "virtual_stages", "expert"), 1)
    stated, plain = (zsim.simulate(job(2, framework, batches=1, **p)) for p in (ones, {}))
    assert stated.to_dict(advice=False) == plain.to_dict(advice=False)


def test_slow_layouts_get_a_warning():
    def warnings(data):
        return " ".join(zsim.simulate(data).to_dict(advice=False)["warnings"])

    across = job(4, tensor=4) | {"cluster": {"ranks": 4, "ranks_per_node": 2}}
    assert "spans 2 nodes" in warnings(across)
    assert "idle for most" in warnings(job(4, pipeline=4, batches=2))
    assert "wrong group" in warnings(job(4, model=EXPERTS, tensor=2, expert_tensor=1))
    assert not warnings(job(8, tensor=4, pipeline=2))


def test_ulysses_shards_over_all_ranks_and_counts_the_batch_over_data_ranks():
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1}
    data = scenario(DENSE, 4, parallel={"context": 2})
    result = zsim.simulate(data | {"sharding": {"framework": "deepspeed", "options": config}})
    rows = steady_collectives(result)
    assert set(rows.group_size[rows.op == "all_to_all"]) == {2}
    assert set(rows.group_size[rows.op != "all_to_all"]) == {4}
    assert len(result.passes[result.passes.kind == "F"]) == 4


@pytest.mark.parametrize("framework", ["generic", "fsdp", "megatron"])
def test_experts_are_sharded_and_reduced_over_their_own_group(framework):
    result = zsim.simulate(job(8, framework, EXPERTS, batches=1, expert=4))
    whole = zsim.simulate(job(1, framework, EXPERTS, batches=1)).ranks.moment_bytes[0]
    assert result.ranks.moment_bytes.sum() == whole
    rows = steady_collectives(result)
    scattered = rows[(rows.op == "reduce_scatter") & (rows.group_size == 2)].bytes.sum()
    assert scattered == 8 * 3 * 96 * 192 * 2  # One gated expert in each block, in 16 bits.


@pytest.mark.parametrize("mode", ["sharded", "async", "consolidated"])
def test_a_mesh_saves_resumes_and_exports(mode):
    data = job(16, "fsdp", EXPERTS, batches=2, tensor=2, pipeline=2, expert=2)
    checkpoint = {"mode": mode, "resume": "host", "export": "gather", "start": "every-rank"}
    result = zsim.simulate(data | {"checkpoint": checkpoint})
    both_moments = 8 * result.parameters.elements.sum()  # Each is saved once, however many hold it.
    assert result.ranks.checkpoint_host_peak_bytes.sum() >= both_moments


@settings(max_examples=8, phases=[Phase.generate])
@given(meshes())
def test_any_accepted_layout_runs_every_pass_once_and_leaks_nothing(data):
    result = zsim.simulate(data)
    parallel, batches = data["parallel"], data["training"]["accumulation"]
    expected = parallel["pipeline"] * parallel["virtual_stages"] * batches
    for kinds in ("F", "BI", "BW"):
        passes = result.passes[result.passes.kind.isin(list(kinds))]
        assert len(passes) == len(passes.groupby(["pipeline_rank", "chunk", "micro_batch"]))
        assert len(passes) == expected
    longer = zsim.simulate(data | {"training": data["training"] | {"steps": 4}})
    assert list(longer.ranks.resting_bytes) == list(result.ranks.resting_bytes)


@pytest.mark.parametrize(
    ("name", "tokens", "data_ranks"),
    [("llama-3.1-405b", 16 * 2**20, 128), ("deepseek-v3", 15360 * 4096, 128)],
)
def test_the_published_jobs_have_their_reports_batch(name, tokens, data_ranks):
    published = prepare(zsim.load(SCENARIOS / "published" / f"{name}.yaml"))
    assert published.global_batch * published.workload.sequence_length == tokens
    assert published.data_group.size == data_ranks
