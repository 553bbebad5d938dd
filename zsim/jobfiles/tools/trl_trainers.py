"""This module lists TRL's trainers, and tells which one a job uses, since a recipe does not say."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.tools.trainer import program_name


class Trainer(NamedTuple):
    """This is what one of TRL's trainers does with a batch."""

    has_pairs: bool = False
    has_reference: bool = False
    is_tiled: bool = True
    """If true, TRL 1.20 computes its log-probabilities in tiles."""
    labels: int | None = None
    """If set, the model is a classifier with so many outputs."""
    disables_dropout: bool = True
    completes_prompts: bool = False
    """If true, a sequence is a prompt and up to `max_completion_length` generated tokens."""


_COMPLETING = Trainer(disables_dropout=False, completes_prompts=True)
TRAINERS = {
    "sft": Trainer(disables_dropout=False),
    "dpo": Trainer(has_pairs=True, has_reference=True),
    "kto": Trainer(has_reference=True),
    "bco": Trainer(has_reference=True, is_tiled=False),
    **dict.fromkeys(("orpo", "cpo"), Trainer(has_pairs=True, is_tiled=False)),
    "reward": Trainer(has_pairs=True, is_tiled=False, labels=1),
    "prm": Trainer(is_tiled=False, labels=2),
    **dict.fromkeys(("grpo", "gmpo", "distillation", "sdft", "sdpo"), _COMPLETING),
    "rloo": _COMPLETING._replace(has_reference=True),
    **dict.fromkeys(("gkd", "gold"), Trainer(is_tiled=False)),
    **dict.fromkeys(
        ("online_dpo", "nash_md", "xpo"),
        Trainer(has_pairs=True, has_reference=True, is_tiled=False),
    ),
    "ppo": Trainer(has_reference=True, is_tiled=False),
}
_SYNONYMS = {"cpt": "sft", "simpo": "cpo", "apo": "dpo", "ipo": "dpo", "rm": "reward"}
_NAME = "|".join(sorted([*TRAINERS, *_SYNONYMS], key=len, reverse=True))
_IN_A_NAME = re.compile(rf"(?<![a-z])({_NAME})(?![a-z])")
_IN_A_COMMENT = re.compile(rf"\btrl ({_NAME})\b|(?<![a-z])({_NAME})(?:\.py| ?trainer|config)\b")
_PREFERENCE = ("dpo", "orpo", "cpo", "kto", "bco")
_TAKEN_BY = {
    "teacher_model_name_or_path": ("gkd", "gold", "distillation"),
    "reward_model_path": ("online_dpo", "nash_md", "xpo", "ppo", "rloo"),
    "num_generations": ("grpo", "rloo", "gmpo", "sdft", "sdpo"),
    "reward_funcs": ("grpo", "rloo", "gmpo", "sdpo"),
    "use_vllm": ("grpo", "rloo", "gmpo", "online_dpo", "distillation", "sdft", "sdpo"),
    "vllm_mode": ("grpo", "rloo", "gmpo", "online_dpo", "distillation", "gold", "sdft", "sdpo"),
    "max_new_tokens": ("online_dpo", "gkd", "nash_md", "xpo"),
    "max_completion_length": ("grpo", "rloo", "gmpo", "gold", "distillation", *_PREFERENCE),
    "center_rewards_coefficient": ("reward",),
    "desirable_weight": ("kto",),
    "undesirable_weight": ("kto",),
    "cpo_alpha": ("cpo",),
    "simpo_gamma": ("cpo",),
    "precompute_ref_log_probs": ("dpo", "kto"),
    "beta": (*_PREFERENCE, "grpo", "rloo"),
    "max_prompt_length": (*_PREFERENCE, "grpo", "rloo"),
    "packing": ("sft", "gkd"),
    "dataset_text_field": ("sft", "gkd"),
    "assistant_only_loss": ("sft",),
    "completion_only_loss": ("sft",),
    "max_seq_length": ("sft",),
}
"""Only these trainers take each key, the likeliest first. In a conflict the earlier key counts."""
_BY_LOSS = {
    **dict.fromkeys(("nll", "dft", "chunked_nll"), ("sft", "gkd")),
    **dict.fromkeys(("simpo", "alphapo"), ("cpo",)),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), ("kto",)),
    **dict.fromkeys(("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo"), ("grpo", "gmpo", "sdpo")),
}
KEYS = (*(key for key in _TAKEN_BY if key not in ("max_seq_length", "max_new_tokens")), "loss_type")
"""Any of these keys marks a job as TRL's."""


def named_by_program(job: ParsedJob) -> str | None:
    """Return the trainer that a command such as `trl sft` or `run_dpo.py` names."""
    return next(_named_in(program_name(job)), None)


def trainer_of(job: ParsedJob) -> Entry:
    """Return the job's trainer, by its command, or else by its keys, comments and names."""
    possible, origin = _possible_by_keys(job)
    named = named_by_program(job)
    if named:
        return Entry(named, f"derived from the command {' '.join(job.program)}")
    clues = ((name, place) for name, place in _clues(job) if name in possible)
    name, place = next(clues, (possible[0], origin))
    return Entry(name, f"derived from {place}" if place else "assumed")


def _possible_by_keys(job: ParsedJob) -> tuple[tuple[str, ...], str]:
    keys = job.keys
    found = [
        (names, keys.statements[k][0]) for k, names in _TAKEN_BY.items() if k in keys.statements
    ]
    if stated := keys.find("loss_type"):
        loss = "".join(keys.strings("loss_type").value[:1])
        found.append((_BY_LOSS.get(loss, ("dpo", "cpo", "online_dpo")), stated))
    if not found:
        return tuple(TRAINERS), ""
    (first, stated), *_ = found
    return tuple(n for n in first if all(n in names for names, _ in found)) or first, stated.place


def _clues(job: ParsedJob) -> Iterator[tuple[str, str]]:
    """Yield the trainers that the recipe's comments and names suggest, the surest first."""
    document = job.keys.document
    for comment in re.findall(r"(?m)^[ \t]*#.*", document.text.lower()):
        for name in map("".join, _IN_A_COMMENT.findall(comment)):
            yield _SYNONYMS.get(name, name), f"a comment in {document.name}"
    for part in reversed(document.path.absolute().parts[-2:] if document.path else ()):
        yield from ((name, f"the name {part}") for name in _named_in(part))
    for stated in filter(None, map(job.keys.find, ("output_dir", "hub_model_id", "run_name"))):
        yield from ((name, stated.place) for name in _named_in(str(stated.value)))


def _named_in(text: str) -> Iterator[str]:
    """Yield the trainers in a name, the last first: `zephyr-sft-dpo` is made by DPO."""
    names = _IN_A_NAME.findall(text.lower().replace("-", "_"))
    return (_SYNONYMS.get(name, name) for name in reversed(names))
