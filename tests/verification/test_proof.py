"""Every framework and strategy trains as one optimizer would, and a broken program does not."""

from dataclasses import replace

import pytest
from generators import SHARDING_STRATEGIES, scenarios
from hypothesis import given, settings
from hypothesis import strategies as st
from support import inventory, scenario, written

import zsim
from zsim.frameworks.registry import FRAMEWORKS
from zsim.partition.ownership import OwnershipMap
from zsim.partition.placement import Ranges
from zsim.program.operations import Effect, Wait
from zsim.verification import audit as rules
from zsim.verification.audit import audit
from zsim.verification.execution import execute
from zsim.verification.faults import Fault
from zsim.verification.proof import prove


def assert_proved(data):
    proof = prove(zsim.load(data))
    assert (proof.findings, proof.execution.difference) == ([], None)
    assert proof.execution.steps >= 6
    assert proof.execution.largest_error <= 1e-12


@pytest.mark.parametrize("strategy", SHARDING_STRATEGIES)
@settings(max_examples=15)
@given(data=st.data())
def test_every_strategy(strategy, data):
    assert_proved(data.draw(scenarios("generic", strategy)))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@given(data=st.data())
def test_every_framework(framework, data):
    assert_proved(data.draw(scenarios(framework)))


@pytest.mark.parametrize(
    "sharding",
    [
        {"framework": "torch-zero", "options": {"overlap_with_ddp": True, "shard_buckets": True}},
        {"framework": "megatron", "partition": "snake"},
        {"framework": "megatron", "stage": 0},
        {"partition": lambda tensors, ranks: {t.name: len(t.name) % ranks for t in tensors}},
        {"framework": "fsdp", "shard_group": 16},
        {"stage": 3, "partition": "hybrid"},
    ],
)
def test_other_schedules_on_many_ranks(sharding):
    assert_proved(scenario(ranks=64, sharding=sharding))


def test_muon_with_replicated_adam():
    partition = {"strategy": "sorted-round-robin", "groups": {"adam": "replicated"}}
    optimizer = {"name": "muon", "clip_norm": 1}
    assert_proved(scenario(optimizer=optimizer, sharding={"partition": partition}))


def without(program, unwanted):
    """Drops the first operation that is `unwanted` from each passage of step 2."""

    def kept(operations):
        first = next(filter(unwanted, operations), None)
        return [op for op in operations if op is not first]

    return tuple(replace(p, operations=kept(p.operations)) if p.step == 2 else p for p in program)


@pytest.mark.parametrize(
    ("effect", "optimizer", "rule"),
    [
        (Effect.GRADIENT, {}, rules.GRADIENT),
        (Effect.NORM, {"clip_norm": 1}, rules.NORM),
        (Effect.PARAMETER, {}, rules.PARAMETER),
        (Effect.UPDATE, {}, rules.ONCE),
        (Effect.TENSOR_NORMS, {"name": "lamb"}, rules.GRADIENT),
        (Effect.DIRECTION, {"name": "muon", "gather": "all-gather"}, rules.GRADIENT),
        (Effect.RESULT, {"name": "muon", "gather": "all-to-all"}, rules.GRADIENT),
    ],
)
def test_a_deleted_operation_fails_both_checks(effect, optimizer, rule):
    def delete(_, program):
        return without(program, lambda op: getattr(op, "effect", None) is effect)

    data = scenario(optimizer=optimizer, sharding={"partition": "rows"})
    layouts, program = written(data)
    assert [finding.rule for finding in audit(layouts, delete(layouts, program))] == [rule]
    assert execute(layouts, Fault(rewrite=delete)).difference.step in (2, 3)


def test_a_deleted_wait_is_a_race_that_both_checks_see():
    def delete(_, program):
        return without(program, lambda op: isinstance(op, Wait))

    layouts, program = written(scenario())
    (finding,) = audit(layouts, delete(layouts, program))
    assert "runs late" in finding.detail
    assert execute(layouts, Fault(rewrite=delete)).difference.step == 2


@pytest.mark.parametrize("ranges", [((0, 3, 0), (4, 8, 1)), ((0, 5, 0), (4, 8, 1)), ((0, 8, 7),)])
def test_the_audit_finds_a_gap_an_overlap_and_a_stray_owner(ranges):
    layouts, program = written(scenario(inventory(8), ranks=2))
    broken = replace(layouts[0], ownership=OwnershipMap(2, {"p0.weight": Ranges(8, ranges)}))
    assert [finding.rule for finding in audit((broken,), program)] == [rules.OWNER]


def test_the_audit_names_ranks_that_skip_a_collective():
    data = scenario(sharding="torch-zero", checkpoint={"callers": [0]})
    (finding,) = audit(*written(data))
    assert finding.rule == rules.ORDER
    assert "ranks 1-3 never join" in finding.detail


@pytest.mark.parametrize(("stages", "batches", "kept"), [(1, 4096, 4), (2, 4097, 9), (2, 6, 6)])
def test_the_audit_follows_four_rounds_and_any_partial_one(stages, batches, kept, monkeypatch):
    programs = []
    monkeypatch.setattr(
        "zsim.verification.proof.audit", lambda x, p: programs.append(p) or audit(x, p)
    )
    model = {"layers": 2, "hidden": 16, "heads": 4, "vocab": 32}
    sections = {"training": {"accumulation": batches}, "parallel": {"pipeline": stages}}
    assert_proved(scenario(model, **sections))
    assert {each.label.micro_batch for each in programs[0] if each.label} == set(range(kept))
