"""Scenarios as people save and type them."""

import gzip
import json

import pytest
from support import SCENARIOS, inventory, layout_of, scenario

import zsim

CLEAN = """\
model: gpt2
cluster:
  device: {preset: h100-80gb, memory: 80 GiB}
  ranks: 16
  inter_node: {bandwidth: 50 GB/s}
training: {precision: {parameter: bf16, gradient: bf16}, sequence_length: 1000}
sharding: {partition: round-robin, options: {bucket_size: 500000000}}
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\N{BYTE ORDER MARK}{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        f"# Jos\xe9\u2019s caf\xe9\n{CLEAN}".encode("cp1252"),
        f"---\n{CLEAN}---\n# nothing more\n",
        f"$schema: zsim.io.schema.json\n{CLEAN}",
        *(
            CLEAN.replace(old, new)
            for old, new in [
                ("gpt2", "GPT2"),
                ("h100-80gb", "H100"),
                ("h100-80gb", "NVIDIA H100 80GB HBM3"),
                ("80 GiB", "80GiB"),
                ("ranks: 16", 'ranks: "16"'),
                ("50 GB/s", "400Gbps"),
                ("50 GB/s", "400 Gbit/s"),
                ("bf16", "bfloat16"),
                ("1000", "1_000"),
                ("1000", "'1,000'"),
                ("80 GiB", "'81,920 MiB'"),
                ("50 GB/s", "50 000 MB/s"),
                ("gpt2", "' gpt2 '"),
                ("500000000", "5e8"),
                ("round-robin", "Round_Robin"),
            ]
        ),
    ],
)
def test_a_variant_gives_the_clean_files_result(content, saved):
    assert zsim.simulate(saved(content)).to_dict(advice=False) == zsim.simulate(
        saved(CLEAN)
    ).to_dict(advice=False)


def test_blanks_around_a_value_count_only_in_a_name():
    training = {"recompute": " selective ", "compile": " true "}
    result = zsim.load(scenario(training=training)).settings.training
    assert (result.recompute, result.compile) == ("selective", True)
    model = {"params": [{"name": name, "shape": [4]} for name in ("a", "a ")]}
    assert [*zsim.simulate(scenario(model)).parameters.name] == ["a", "a "]


@pytest.mark.parametrize(
    ("key", "bare", "meant"),
    [
        ("cluster.device.peak_flops", 989, "989e12"),
        ("cluster.device.memory", 80, "80 GiB"),
        ("cluster.host_memory", "512", "512 GiB"),
        ("cluster.inter_node.latency", 5, "5 us"),
        ("training.activation_memory", 12, "12 GiB"),
        ("sharding.options.bucket_size", 25, "25 MiB"),
        ("checkpoint.time_between_failures", 8, "8 h"),
    ],
)
def test_a_forgotten_unit_is_a_gap(key, bare, meant):
    def reasons(value):
        found = layout_of(zsim.load(scenario(), {key: value})).job.remarks.gaps
        return [gap.reason for gap in found if gap.key == key]

    (reason,) = reasons(bare)
    assert reason.endswith(f"did you mean {meant}?")
    assert not reasons(meant)


def test_json_with_tabs_keeps_its_lines(saved):
    with pytest.raises(zsim.ScenarioError, match=r"run\.json:4: cluster\.ranks"):
        zsim.load(saved(json.dumps(scenario("gpt2", 0), indent="\t"), "run.json"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("50 GB/s", "400", ":5: cluster.inter_node.bandwidth: 400 needs a unit"),
        ("50 GB/s", "400 gb/s", "could mean bits or bytes"),
        ("{parameter: bf16, gradient: bf16}", "bf16", "whether there is a master copy"),
        ("80 GiB", "80Gb", "could mean bits or bytes; write GB"),
        ("h100-80gb", "H800 PCIe", "no preset is a H800 PCIe"),
        ("h100-80gb", "a100", "write a100-40gb or a100-80gb"),
        ("  ranks: 16", "  ranks: 16\n  ranks: 8", ":5: not valid YAML: found duplicate key"),
        ("ranks:", "rank:", ":4: cluster.rank: unknown key; did you mean 'ranks'?"),
        ("gpt2", "gtp2", ":1: model: unknown preset or file 'gtp2'; did you mean 'gpt2'?"),
        ("gpt2", "someone/some-model", "write hf://someone/some-model"),
        (
            "gpt2",
            "{source: gpt2, frozen: '*.wtf.*'}",
            "model.frozen: the pattern '*.wtf.*' matches no",
        ),
        ("gpt2", "{layers: 1e9, hidden: 8, heads: 2, vocab: 9}", "the limit is 200,000 tensors"),
        ("gpt2", "{parameters: 1e20}", "model: the limit is"),
        ("ranks: 16", "ranks: 131073", ":4: cluster.ranks: the limit is 131,072 ranks"),
        *(
            ("ranks: 16", f"ranks: {bad}", ":4: cluster.ranks")
            for bad in (0, -1, ".nan", ".inf", 1.5, "true")
        ),
        ("sequence_length: 1000", "accumulation: 1e9", "simulated operations"),
        ("partition: round-robin", "tensor_parallel: 2", "the section `parallel`"),
        ("1000", "32.000", "32.000 could be 32 or 32000"),
        ("1000", "4,096", ":6: the comma splits 4,096 in two"),
        ("80 GiB", "'79,5 GiB'", "has a decimal comma"),
        ("bandwidth: 50 GB/s", "latency: '1,250 us'", "could be 1250 or 1.250"),
        ("training:", "---\ntraining:", ":7: a second YAML document"),
        ("model: gpt2", "version: 2\nmodel: gpt2", "upgrade it"),
        ("gpt2", "[" * 60 + "]" * 60, "nested more than"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(old, new, message, cli, saved, tmp_path):
    run = cli("run", saved(CLEAN.replace(old, new)), "--out", tmp_path / "out")
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert message in run.err
    assert "run.yaml" in run.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("twin", "message"), [({"tied_to": "q"}, "no untied row"), ({"shape": [5]}, "one shape")]
)
def test_a_bad_tie_names_its_key(twin, message):
    model = inventory(4)
    model["params"].append({"name": "head", "shape": [4], "tied_to": "p0.weight"} | twin)
    with pytest.raises(zsim.ScenarioError, match=rf"model\.params\.1\.tied_to: .*{message}"):
        zsim.simulate(scenario(model))


def test_bombs_are_refused(saved):
    aliases = "a0: &a0 [x, x]\n" + "".join(
        f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)
    )
    with pytest.raises(zsim.ScenarioError, match="aliases expand"):
        zsim.load(saved(aliases))
    with pytest.raises(zsim.ScenarioError, match="64 MiB"):
        zsim.load(saved(gzip.compress(b" " * (65 * 2**20), 1)))


@pytest.mark.parametrize("path", sorted(SCENARIOS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_scenario_asks_a_question_runs_and_verifies(path, cli):
    assert path.read_text().splitlines()[0].endswith("?")
    assert cli("run", path).status == 0
    assert cli("verify", path).status == 0


def test_the_schema_accepts_the_shipped_scenarios_and_refuses_a_misspelt_key(cli):
    import jsonschema

    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").out))
    for path in SCENARIOS.glob("*.yaml"):
        validator.validate(json.loads(json.dumps(zsim.load(path).data)))
    validator.validate({"$schema": "zsim.io.schema.json"} | scenario())
    assert not validator.is_valid(scenario(training={"micro_batches": 2}))


@pytest.mark.parametrize(("typed", "tokens"), [("10B", 1e10), ("1.5 t", 1.5e12), ("3e9", 3e9)])
def test_tokens_as_people_count_them(typed, tokens):
    data = {"model": "gpt2", "cluster": {"ranks": 1}, "training": {"tokens": typed}}
    assert zsim.load(data).settings.training.tokens == tokens
