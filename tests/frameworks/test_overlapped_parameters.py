"""With `overlap_parameters`, new weights travel beside the next forward, and none is read stale."""

from dataclasses import replace

import pytest
from generators import SHARDING_STRATEGIES
from support import inventory, scenario, steady_collectives, written

import zsim
from zsim.program.operations import Effect, Wait
from zsim.verification.audit import audit
from zsim.verification.tracker import PARAMETER

ROWS, WIDTH, LAYERS = 4096, 4096, 8
RATE = 1e10
SECONDS = 2 * ROWS * WIDTH / RATE
"""One layer's weight crosses the link in this time."""
PLAIN = dict.fromkeys(("latency", "start_seconds", "half_rate_bytes", "pair_penalty"), 0)
PLAIN |= {"bandwidth": "10 GB/s", "efficiency": 1}


def job(overlaps, tokens=2048, partition="round-robin", stage=1, **options):
    """Each layer is a bucket, and collectives do not slow compute."""
    device = {"preset": "h100-80gb", "overlap_slowdown": 0}
    options |= {"overlap_parameters": overlaps}
    return scenario(
        inventory(*[(ROWS, WIDTH)] * LAYERS),
        cluster={"intra_node": PLAIN, "device": device},
        training={"sequence_length": tokens},
        sharding={"stage": stage, "partition": partition, "options": options},
    )


def forward_seconds(result):
    forward = result.passes.query("kind == 'F'")
    return (forward.end - forward.start).sum()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("tokens", [2048, 2**18])
def test_forward_and_the_transfers_form_a_pipeline(tokens, stage):
    """Two steps in a pipeline take the slower one for every layer, and the faster one once."""
    plain, early = (zsim.simulate(job(each, tokens, stage=stage)) for each in (False, True))
    layer = forward_seconds(plain) / LAYERS
    assert (layer > SECONDS) == (tokens > 2048)
    expected = LAYERS * max(layer, SECONDS) + min(layer, SECONDS)
    assert forward_seconds(early) == pytest.approx(expected)
    assert plain.step_time - early.step_time == pytest.approx((LAYERS - 1) * min(layer, SECONDS))


@pytest.mark.parametrize("sync", ["all-gather", "broadcast"])
def test_buckets_go_once_each_in_forwards_order(sync):
    result = zsim.simulate(job(True, parameter_sync=sync))
    calls = steady_collectives(result).query("name == 'parameters'")
    assert (list(calls.phase), calls.bytes.sum()) == (["forward"] * LAYERS, LAYERS * SECONDS * RATE)
    rows = result.timeline_of(0).query("step == 3 and phase == 'forward' and kind == 'transfer'")
    assert list(rows.tensors) == [f"p{layer}.weight" for layer in range(LAYERS)]


def test_a_save_first_brings_the_last_updates_weights():
    plain, early = (zsim.checkpoint(job(each))["stall"]["total"] for each in (False, True))
    assert early - plain == pytest.approx(LAYERS * SECONDS)


@pytest.mark.parametrize("partition", SHARDING_STRATEGIES)
def test_verify_proves_it_on_any_map(partition):
    sharding = {"stage": 2, "partition": partition, "options": {"overlap_parameters": True}}
    assert zsim.verify(scenario(sharding=sharding, training={"accumulation": 3}))["passed"]


def test_the_audit_finds_a_layer_that_does_not_wait():
    layouts, program = written(job(True))

    def waits_for_layer_3(op):
        awaited = op.after if isinstance(op, Wait) else ()
        return any(
            each.effect is Effect.PARAMETER and each.tensors[0].name == "p3.weight"
            for each in awaited
        )

    hasty = tuple(
        replace(each, operations=[op for op in each.operations if not waits_for_layer_3(op)])
        for each in program
    )
    assert not audit(layouts, program)
    ((rule, detail),) = audit(layouts, hasty)
    assert rule == PARAMETER and "p3.weight is read before" in detail


@pytest.mark.parametrize("stage", [0, 3])
def test_other_stages_say_that_it_changes_nothing(stage):
    plain, early = (zsim.simulate(job(each, stage=stage)) for each in (False, True))
    assert plain.step_time == early.step_time
    assert f"overlap_parameters has no effect in stage {stage}." in early.to_dict()["notes"]
