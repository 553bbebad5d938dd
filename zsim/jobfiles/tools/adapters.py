"""This module puts LoRA, quantized weights and the reference model of preference training."""

from collections.abc import Callable, Sequence

from zsim.io.errors import ScenarioError
from zsim.io.schema import Fraction
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.model.tensors import globs_for
from zsim.model.transforms.lora import Lora, is_target

_GENERATING = (
    *(
        "grpo",
        "gdpo",
        "gmpo",
        "rloo",
        "ppo",
        "ebft",
        "online_dpo",
        "nash_md",
        "xpo",
        "sdft",
        "sdpo",
    ),
    *("gkd", "gold", "distillation"),
)


def put_lora(
    job: ParsedJob, rank: Entry, targets: Entry, saved: Entry, default_dropout: float = 0.0
) -> None:
    """Put the LoRA settings. `saved` is PEFT's `modules_to_save`."""
    job.put("model.lora.rank", rank)
    job.put("model.lora.dropout", job.keys.get(Fraction, "lora_dropout", default=default_dropout))
    if {"all", "all_linear"} & {*targets.value}:
        targets = targets.derive(["all-linear"])
    job.put("model.lora.targets", _matching_targets(job, targets))
    job.put_nonempty("model.lora.modules_to_save", saved)
    parameters = job.keys.strings("lora_target_parameters", "target_parameters")
    job.put_nonempty("model.lora.target_parameters", parameters)
    job.draft.put("checkpoint.exclude_frozen_parameters", True, "derived: only adapters are saved")
    if dora := next(filter(job.keys.is_on, ("use_dora", "peft_use_dora")), None):
        job.gap(dora, "DoRA's norms of the merged weights are not modelled", "more")


def doubt_saved(job: ParsedJob, name: str, rank: str) -> None:
    """Make a gap of the saved adapter that the key `name` loads, unless `rank` is stated too."""
    if job.keys.is_on(name) and not job.keys.has(rank):
        reason = "the saved adapter's rank and targets are not read"
        job.gap(name, reason, "either", settled_by=["model.lora.rank"])


def _matching_targets(job: ParsedJob, targets: Entry) -> Entry:
    """Drop the targets that match no module, as PEFT does as long as another matches."""
    kept = [name for name in targets.value if is_target(job.model, name)]
    if kept and (lost := [name for name in targets.value if name not in kept]):
        job.note(f"No module is called {', '.join(lost)}, so it has no adapter.")
    return targets._replace(value=kept or targets.value)


def default_targets(job: ParsedJob) -> Sequence[str]:
    """Return PEFT's default: the query and value projections, or the one that holds both."""
    names = {module.name.rpartition(".")[2] for module in job.model.modules}
    fused = (["qkv_proj"], ["c_attn"], ["query_key_value"])
    choices = (["q_proj", "v_proj"], *fused, ["query", "value"])
    return next((choice for choice in choices if names.issuperset(choice)), ["all-linear"])


def put_trained(job: ParsedJob, origin: Entry, is_trained: Callable[[str], bool]) -> None:
    """Freeze the tensors whose names are not trained, with one glob for a whole module."""
    tensors = job.model.tensors
    frozen = globs_for((t for t in tensors if not is_trained(t.name)), tensors)
    if job.draft.get("model.head.labels"):
        frozen = [name for name in frozen if not name.startswith("lm_head.")]
    job.put("model.frozen", origin.derive(frozen or None))


def put_quantization(job: ParsedJob, bits: Entry, double_quantization: Entry) -> None:
    """Put the frozen weights' dtype, unless `bits` is None."""
    if not bits.value:
        return
    if not job.draft.get("model.lora.rank"):
        message = f"Trainer cannot train {bits.value}-bit weights without adapters ({bits.origin})"
        raise ScenarioError(f"{message}; add LoRA, or load them unquantized")
    if bits.value not in (4, 8):
        reason = f"{bits.value}-bit weights are not modelled, so 4 or 8 bits are simulated"
        job.gap(bits.key or "bits", reason, "less", settled_by=["model.frozen_dtype"])
    job.put("model.frozen_dtype", bits.derive("nf4" if bits.value <= 4 else "int8"))
    if bits.value <= 4:
        job.put("model.double_quantization", double_quantization)


def loaded_bits(job: ParsedJob) -> Entry:
    """Return 4 or 8 for `load_in_4bit` or `load_in_8bit`, or else None."""
    four, eight = job.keys.switch("load_in_4bit"), job.keys.switch("load_in_8bit")
    return four.derive(4) if four.value else eight.derive(8 if eight.value else None)


def put_method(
    job: ParsedJob,
    method: Entry,
    has_pairs: bool,
    has_reference: bool,
    names_reference: bool = False,
) -> None:
    """Put a training method's pairs and reference model, and make gaps of what zsim leaves out.

    With LoRA the reference is the model with its adapters off, unless the job names another.
    """
    job.has_pairs = has_pairs
    if has_reference and not job.keys.is_on("precompute_ref_log_probs"):
        has_copy = names_reference or not job.draft.get("model.lora.rank")
        job.put("model.reference" if has_copy else "model.lora.reference_pass", method.derive(True))
    if method.value in _GENERATING and not job.has_engine:
        reason = f"{method.value} generates and scores text, and only its updates are simulated"
        job.gap(method.key or method.value, reason, "more")
    elif method.value == "kto":
        # They run without gradients, one after the other, and so hold less than the step.
        job.gap(method.key or "kto", "KTO's passes for the KL term are not timed", "same")


def put_head(job: ParsedJob, labels: Entry) -> None:
    """Put a classifier or a reward model with so many outputs, unless that is None."""
    job.put("model.head.labels", labels)


def added_lora(job: ParsedJob, plan: PlannedSettings) -> Lora | None:
    """Return the plan's LoRA settings, if the job has no adapters yet."""
    return None if job.draft.get("model.lora.rank") else plan.lora


def changed_bits(job: ParsedJob, plan: PlannedSettings) -> int | None:
    """Return the bits of the plan's quantized weights, if the job loads them another way."""
    is_same = plan.frozen_dtype == job.draft.get("model.frozen_dtype")
    return None if is_same else {"nf4": 4, "int8": 8}.get(plan.frozen_dtype or "")
