"""A mesh's program trains as one optimizer on the whole model would, and a broken one does not."""

import json
from dataclasses import replace

import pytest
from generators import meshes
from hypothesis import given, settings
from hypothesis import strategies as st
from support import scenario, written

import zsim
from zsim.mesh import AXES, Mesh, ParallelDims
from zsim.program.operations import Effect, Message, Wait
from zsim.scenario.parallel import SCHEDULES
from zsim.verification import audit as rules
from zsim.verification.audit import audit
from zsim.verification.execution import execute
from zsim.verification.faults import FAULTS, Fault
from zsim.verification.proof import prove
from zsim.verification.shrink import ReplicatedMesh, small_mesh

DENSE = {"layers": 2, "hidden": 16, "heads": 4, "vocab": 33, "tied_embeddings": True}
MIXTURE = DENSE | {"experts": 4, "experts_per_token": 2}
EVERY_AXIS = {"tensor": 2, "context": 2, "pipeline": 2, "expert": 4}
MESH_FAULTS = ("replicated-norm", "unsummed-partial", "unsummed-tied", "wrong-expert-group")


def on_mesh(sharding="generic", model=MIXTURE, ranks=16, optimizer=None, **parallel):
    return scenario(
        model,
        ranks,
        parallel=parallel or EVERY_AXIS,
        training={"sequence_length": 16, "accumulation": 4, "precision": "fp16-master"},
        optimizer={"clip_norm": 1, "groups": "decay"} | (optimizer or {}),
        sharding=sharding,
    )


def assert_proved(data):
    proof = prove(zsim.load(data))
    assert (proof.findings, proof.execution.difference, proof.execution.steps) == ([], None, 10)
    return proof


def test_experts_that_tensor_ranks_share_are_gathered_with_one_data_rank():
    sharding = {"framework": "fsdp", "options": {"wrap_one_rank": False}}
    assert_proved(on_mesh(sharding, ranks=2, tensor=2))


@settings(max_examples=10)
@given(meshes(), st.booleans())
def test_generated_meshes(data, sequence):
    data["parallel"]["sequence"] = sequence or "experts" in str(data["model"])
    assert_proved(data)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_tied_embedding_whose_copies_have_different_owners(schedule):
    assert_proved(on_mesh({"stage": 3}, DENSE, 4, pipeline=2, schedule=schedule))


def test_a_tied_head_joins_the_group_of_its_embedding():
    groups = [{"match": "*embed*", "weight_decay": 0.5}]
    assert_proved(on_mesh("megatron", DENSE, 4, {"groups": groups}, pipeline=2))


@pytest.mark.parametrize(
    "sharding",
    [
        {"framework": "megatron", "stage": 0},
        {"framework": "fsdp", "shard_group": 2},
        {"stage": 0, "options": {"gradient_sync": "reduce-scatter"}},
        {"partition": lambda tensors, ranks: {t.name: len(t.name) % ranks for t in tensors}},
    ],
)
def test_the_norm_counts_each_expert_once(sharding):
    assert_proved(on_mesh(sharding))


def test_a_weight_shared_by_inner_chunks_is_refused():
    rows = [{"name": f"layers.{i}.weight", "shape": [4, 5]} for i in range(4)]
    rows[2]["tied_to"] = "layers.1.weight"
    with pytest.raises(zsim.ScenarioError, match=r"chunks 0 and 1 both use 'layers\.1\.weight'"):
        zsim.verify(on_mesh(model={"params": rows}, ranks=2, pipeline=2))


@pytest.mark.parametrize(
    ("frozen", "sharding"),
    [(["*embed*", "*layers.0.*"], "megatron"), (["*layers.1.*", "model.norm*"], "fsdp")],
)
def test_frozen_blocks(frozen, sharding):
    assert_proved(on_mesh(sharding, {"source": MIXTURE, "frozen": frozen}))


def test_ulysses():
    assert_proved(on_mesh({"framework": "deepspeed", "stage": 3}, DENSE, 4, context=2))


@pytest.mark.parametrize("partition", ["rows", "greedy"])
@pytest.mark.parametrize(
    "optimizer",
    [{"name": "lamb"}, *({"name": "muon", "gather": g} for g in ("all-gather", "all-to-all"))],
)
def test_a_rule_that_needs_whole_tensors_gets_them(optimizer, partition):
    data = on_mesh({"partition": partition}, ranks=8, optimizer=optimizer, tensor=2, expert=2)
    assert not assert_proved(data).execution.problem.blocks


def test_muon_on_pieces_is_named_as_such():
    data = on_mesh({"partition": "greedy"}, DENSE, 4, {"name": "muon"}, tensor=2)
    proof = assert_proved(data)
    assert any("its own piece" in limit for limit in proof.figures()["not_checked"])
    assert any("depends on the mesh" in note for note in proof.layout.job.remarks.notes)


def test_megatron_really_reduces_undealt_experts_with_the_rest():
    """Its `allreduce` attribute looks at the expert axis alone, and not at expert_tensor."""
    proof = prove(zsim.load(on_mesh("megatron", ranks=4, tensor=2, expert_tensor=1)))
    assert [finding.rule for finding in proof.findings] == [rules.GRADIENT]
    assert proof.execution.difference.step == 1


@pytest.mark.parametrize(
    ("fault", "sharding"),
    [(fault, "megatron") for fault in FAULTS if fault != "tied-twice"]
    + [(fault, sharding) for fault in MESH_FAULTS for sharding in ("fsdp", "generic")],
)
def test_each_fault_is_caught_on_every_axis_at_once(fault, sharding):
    layouts, _ = written(on_mesh(sharding))
    difference = execute(layouts, FAULTS[fault], steps=4, restore_after=3).difference
    assert difference
    assert difference.step == 1 or fault not in MESH_FAULTS


@pytest.mark.parametrize("fault", MESH_FAULTS[1:])
def test_the_audit_sees_a_missing_sum_too(fault):
    layouts, program = written(on_mesh())
    (finding,) = audit(layouts, FAULTS[fault].rewrite(layouts, program))
    assert finding.rule == rules.GRADIENT
    assert finding.detail.startswith("step 1, stage ")


@pytest.mark.parametrize(
    ("fault", "model", "parallel", "reason"),
    [
        ("replicated-norm", DENSE, {"pipeline": 2}, "one tensor rank"),
        ("unsummed-partial", DENSE, {"tensor": 2, "sequence": False}, "set parallel.sequence"),
        ("unsummed-tied", DENSE, {"tensor": 2}, "one stage"),
        ("unsummed-tied", DENSE | {"tied_embeddings": False}, {"pipeline": 2}, "is tied"),
        ("tied-twice", DENSE, {"pipeline": 2}, "its own copy"),
        ("wrong-expert-group", DENSE, {"tensor": 2}, "no experts"),
        ("wrong-expert-group", MIXTURE, {"pipeline": 2}, "same data group"),
    ],
)
def test_a_fault_that_the_mesh_rules_out_says_why(fault, model, parallel, reason):
    with pytest.raises(zsim.ScenarioError, match=f"cannot arise here.*{reason}"):
        zsim.verify(on_mesh(model=model, ranks=4, **parallel), fault)


def dropping(unwanted):
    def rewrite(_, program):
        return tuple(
            replace(p, operations=[op for op in p.operations if not unwanted(op)]) for p in program
        )

    return rewrite


def along(axis, effect):
    return lambda op: getattr(op, "effect", None) is effect and op.group.axis == axis


@pytest.mark.parametrize(
    ("unwanted", "rule"),
    [
        (along("pipeline", Effect.NORM), rules.NORM),
        (along("tensor", Effect.NORM), rules.NORM),
        (along("pipeline", Effect.OVERFLOW), rules.NORM),
        (along("tensor", Effect.PIECES), rules.GRADIENT),
        (lambda op: isinstance(op, Message) and op.op == "send" and op.peer == 0, rules.ORDER),
    ],
)
def test_a_deleted_operation_fails_both_checks(unwanted, rule):
    optimizer = {"name": "muon", "gather": "all-gather"}
    layouts, program = written(on_mesh("generic", DENSE, 8, optimizer, tensor=2, pipeline=2))
    delete = dropping(unwanted)
    assert [finding.rule for finding in audit(layouts, delete(layouts, program))] == [rule]
    assert execute(layouts, Fault(rewrite=delete)).difference


@pytest.mark.parametrize("effect", [Effect.ACTIVATIONS, Effect.ACTIVATION_GRADIENTS])
def test_a_pass_that_does_not_wait_for_its_input_goes_wrong(effect):
    def awaits(op):
        return isinstance(op, Wait) and any(each.effect is effect for each in op.after)

    layouts, _ = written(on_mesh(model=DENSE, ranks=2, pipeline=2, schedule="gpipe"))
    assert execute(layouts, Fault(rewrite=dropping(awaits))).difference.step == 1


@pytest.mark.parametrize(
    ("ranks", "degrees", "replicas"),
    [
        (16384, ParallelDims(tensor=8, context=16, pipeline=16, expert_tensor=8), 1),
        (2048, ParallelDims(pipeline=16, expert=64), 1),
        (4608, ParallelDims(tensor=6, context=2, pipeline=3, expert=8, expert_tensor=2), 4),
    ],
)
def test_a_large_mesh_keeps_each_axis(ranks, degrees, replicas):
    real = Mesh(ranks, degrees)
    small = small_mesh(ReplicatedMesh(real, replicas), stages=2)
    assert small.mesh.ranks <= 64
    assert [small.mesh.size(a) > 1 for a in AXES] == [real.size(a) > 1 for a in AXES]
    assert (small.replicas > 1) == (replicas > 1)


def test_a_deep_pipeline_on_many_ranks(cli, tmp_path):
    model = DENSE | {"layers": 22}
    data = on_mesh("megatron", model, 1536, tensor=4, pipeline=6, virtual_stages=4)
    data["training"]["accumulation"] = 6
    (file := tmp_path / "deep.json").write_text(json.dumps(data))
    run = cli("verify", file)
    assert run.status == 0
    assert "tensor 2 x data 2 x pipeline 4" in " ".join(run.out.split())
