"""Every key that a job states is accounted for: it is read, known to be harmless, or a gap."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from zsim.jobfiles.keys import Keys, Statement
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.table import Key, KeyTable

_NEAR = 0.8
_PLAIN_WORDS = {
    *("data", "dataset", "datasets", "file", "files", "dir", "folder", "split", "splits", "column"),
    *("field", "template", "prompt", "language", "lang", "shuffle", "streaming", "tokenizer"),
    *("log", "logs", "logging", "wandb", "mlflow", "swanlab", "tensorboard", "report", "project"),
    *("output", "run", "job", "experiment", "tags", "verbose", "debug", "hub", "token", "seed"),
    *("lr", "learning", "warmup", "decay", "scheduler", "schedule", "epoch", "epochs", "patience"),
    *("cache", "workers", "preprocessing", "overwrite", "resume", "path", "paths"),
}
_WEIGHTY_WORDS = {
    *("model", "teacher", "ref", "reference", "reward", "vision", "tower", "encoder", "projector"),
    *("lora", "adapter", "peft", "quant", "bits", "dtype", "freeze", "ema", "kv", "offload"),
    *("batch", "length", "len", "tokens", "seq", "size", "pack", "packing", "pad", "padding"),
    *("image", "video", "audio", "pixels", "parallel", "attn", "attention", "optim", "optimizer"),
}


def put_regular_keys(job: ParsedJob, keys: Keys) -> None:
    """Put each key that stands for a scenario key as it is, unless code has put that already."""
    for key in keys.table.regular if keys.table else ():
        job.put(key.setting, getattr(keys, key.type)(key.name))


def account_for(job: ParsedJob, keys: Keys) -> None:
    """Make a gap of each stated key that the table neither reads nor knows to be harmless.

    A key covers the keys nested under it, unless the table lists any of those.
    """
    if not (table := keys.table):
        return
    sections = table.sections
    _note_retired(job, keys, table)
    for name, (stated, *_) in keys.statements.items():
        parent = name.rpartition(".")[0]
        is_covered = parent in keys.statements and parent not in sections
        if is_covered or name in sections or job.draft.ignores(stated.name):
            continue
        if stated.value is None:  # An empty key states nothing.
            continue
        if key := table.covering(name) or table.keys.get(_without_no(name)):
            is_inside = name.startswith(f"{key.name}.") and not keys.has(key.name)
            if key.role == "gap" and (is_inside or _departs(keys, key)):
                job.gap(stated, key.reason, key.memory, settle=key.settle, extremes=key.extremes)
        elif name not in table.retired:
            _meet_unknown(job, table, name, stated)


def _note_retired(job: ParsedJob, keys: Keys, table: KeyTable) -> None:
    older: dict[str, list[str]] = {}
    for name, (stated, *_) in keys.statements.items():
        if name in table.retired and stated.value is not None:
            older.setdefault(table.retired[name], []).append(name)
    if older:
        listed = "; ".join(f"{', '.join(names)} ({last})" for last, names in older.items())
        job.note(f"{table.tool} {table.release} lacks these keys of older releases: {listed}.")


def _without_no(name: str) -> str:
    return re.sub(r"(^|\.)no_", r"\1", name)


def _departs(keys: Keys, key: Key) -> bool:
    """Return whether a gap's key has a value that makes the job differ from zsim's."""
    if isinstance(key.default, bool) and not key.harmless_values:
        is_on = keys.is_on(key.name) or (key.default and not keys.has(key.name, f"no_{key.name}"))
        return is_on != key.default
    if not (stated := keys.find(key.name)):
        return False
    usual = {_comparable(value) for value in (key.default, *key.harmless_values)}
    if key.default in (None, False) and not keys.is_on(key.name):
        return False
    return _comparable(stated.value) not in usual


def _comparable(value: object) -> str:
    text = str(value).strip().lower()
    return f"{float(text):g}" if re.fullmatch(r"-?\d+\.?\d*(e-?\d+)?", text) else text


def _meet_unknown(job: ParsedJob, table: KeyTable, name: str, stated: Statement) -> None:
    """Do what the tool does with a key that it does not know, and offer the nearest name."""
    release = f"{table.tool} {table.release}"
    near = get_close_matches(name, table.keys, n=1, cutoff=_NEAR)
    hint = f"; did you mean {near[0]}?" if near else ""
    if table.unknown_keys == "own":
        is_misspelt = bool(near) and table.keys[near[0]].role != "harmless"
        if is_misspelt or not _is_plainly_harmless(name, stated):
            job.gap(stated, f"only your own script knows what this does{hint}", "either")
    elif near and table.unknown_keys == "refused":
        raise stated.error(
            f"{release} stops at this key, which it does not know{hint} If your release or your "
            f"own script has it, give --ignore {stated.name}"
        )
    elif near:
        job.warn(f"{release} passes over {stated.place}, and so does zsim{hint}")
    elif table.unknown_keys == "ignored" and _words(name, stated).isdisjoint(_WEIGHTY_WORDS):
        job.note(f"{release} passes over {stated.place}, and so does zsim.")
    elif not _is_plainly_harmless(name, stated):
        does = "stops at" if table.unknown_keys == "refused" else "passes over"
        job.gap(stated, f"{release} {does} this key, and another release may not", "either")


def _is_plainly_harmless(name: str, stated: Statement) -> bool:
    """Return whether a key's words say that it concerns data, paths, logging or the schedule."""
    words = _words(name, stated)
    return not words.isdisjoint(_PLAIN_WORDS) and words.isdisjoint(_WEIGHTY_WORDS)


def _words(name: str, stated: Statement) -> set[str]:
    inner = stated.value if isinstance(stated.value, Mapping) else ()
    return {word for each in (name, *inner) for word in re.split(r"[_.]", str(each).lower())}
