"""LoRA, quantized weights and the reference model of preference training."""

from collections.abc import Sequence
from contextlib import suppress

from zsim.io.errors import ScenarioError
from zsim.io.schema import Fraction
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.reading import Reading
from zsim.model.transforms.lora import Lora, with_adapters

_GENERATING = ("grpo", "gdpo", "rloo", "ppo", "gkd", "ebft")


def put_lora(
    job: Reading, rank: Entry, targets: Entry, saved: Entry, usual_dropout: float = 0.0
) -> None:
    job.put("model.lora.rank", rank)
    job.put("model.lora.dropout", job.keys.get(Fraction, "lora_dropout", default=usual_dropout))
    if any(name in ("all", "all-linear", "all_linear") for name in targets.value):
        targets = targets.gives(["all-linear"])
    job.put("model.lora.targets", _matching(job, targets))
    job.put("model.lora.modules_to_save", saved._replace(value=saved.value or None))
    parameters = job.keys.words("lora_target_parameters", "target_parameters")
    job.put("model.lora.target_parameters", parameters._replace(value=parameters.value or None))
    job.draft.put("checkpoint.exclude_frozen_parameters", True, "derived: only adapters are saved")
    job.warn_of(dict.fromkeys(("use_dora", "peft_use_dora"), "DoRA"))


def _matching(job: Reading, targets: Entry) -> Entry:
    """PEFT passes over a name that matches nothing, as long as another does."""
    leaves, kept = {module.name.rpartition(".")[2] for module in job.model.modules}, []
    for name in targets.value:
        with suppress(ScenarioError):
            if name not in leaves and len(targets.value) > 1:
                with_adapters(job.model, Lora(rank=1, targets=(name,)))
            kept.append(name)
    if kept and (lost := [name for name in targets.value if name not in kept]):
        job.draft.notes.append(f"No module is called {', '.join(lost)}, so it has no adapter.")
    return targets._replace(value=kept or targets.value)


def usual_targets(job: Reading) -> Sequence[str]:
    """PEFT's choice: the query and value matrices, or the one that holds both."""
    names = {module.name.rpartition(".")[2] for module in job.model.modules}
    choices = (
        ["q_proj", "v_proj"],
        ["qkv_proj"],
        ["c_attn"],
        ["query_key_value"],
        ["query", "value"],
    )
    return next((choice for choice in choices if names.issuperset(choice)), ["all-linear"])


def put_quantization(job: Reading, bits: Entry, is_nested: Entry) -> None:
    """`bits` is None for weights that are not quantized."""
    if not bits.value:
        return
    if not job.draft.get("model.lora.rank"):
        job.draft.warnings.append(
            "Quantized weights cannot be trained without adapters: simulated unquantized."
        )
        return
    if bits.value not in (4, 8):
        job.draft.warnings.append(
            f"zsim does not model {bits.value}-bit weights: simulated with 4 or 8."
        )
    job.put("model.frozen_dtype", bits.gives("nf4" if bits.value <= 4 else "int8"))
    if bits.value <= 4:
        job.put("model.double_quantization", is_nested)


def loaded_bits(job: Reading) -> Entry:
    four, eight = job.keys.switch("load_in_4bit"), job.keys.switch("load_in_8bit")
    return four.gives(4) if four.value else eight.gives(8 if eight.value else None)


def put_method(
    job: Reading, method: Entry, has_pairs: bool, has_reference: bool, is_named: bool = False
) -> None:
    """With adapters the reference is the same model without them, unless another `is_named`."""
    job.has_pairs = has_pairs
    if has_reference and not job.keys.is_on("precompute_ref_log_probs"):
        has_copy = is_named or not job.draft.get("model.lora.rank")
        job.put("model.reference" if has_copy else "model.lora.reference_pass", method.gives(True))
    if method.value in _GENERATING:
        job.draft.warnings.append(
            f"zsim does not model the generation and scoring of {method.value}: only its "
            "training passes are simulated."
        )
    elif method.value == "kto":
        job.draft.warnings.append("zsim does not model kto's extra passes for the KL term.")
