"""This module holds a job while it is read, and the steps that every tool's reader shares."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from zsim.gaps import Gap, Overrides
from zsim.hardware.names import presets_like
from zsim.io.errors import ScenarioError
from zsim.jobfiles.documents import JobFiles
from zsim.jobfiles.draft import Draft, Entry
from zsim.jobfiles.fsdp_dialects import TRAINER, FsdpDialect
from zsim.jobfiles.keys import Keys, Statement
from zsim.jobfiles.launchers import (
    Launcher,
    LaunchSize,
    launch_size,
    put_launch_size,
    variable_keys,
)
from zsim.jobfiles.shell.unknown import first_unknown, readable
from zsim.model.model import Model
from zsim.model.preset_names import preset_named, quantization_named
from zsim.model.presets import PRESETS, with_tower
from zsim.model.readers import hub
from zsim.model.readers.sources import load_model

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def loaded_preset(name: str) -> str | None:
    """Return the preset for what a tool loads under this name, which includes a tower."""
    if name in PRESETS:
        return name
    preset = preset_named(name)
    return preset and (with_tower(preset) or preset)


@dataclass
class ParsedJob:
    """This is a user's job as keys, with the draft scenario that its tool's reader fills in."""

    files: JobFiles
    keys: Keys
    """These are the training program's flags, over its config file."""
    program: list[str]
    """This is its name and subcommand, such as `trl sft`, or empty for a config file alone."""
    launcher: Launcher
    accelerate: Keys
    """These are accelerate's flags, over its config file."""
    draft: Draft
    has_pairs: bool = False
    """A sample is a chosen and a rejected answer, and so two sequences."""
    has_engine: bool = False
    """An inference engine generates the samples, and the `rl` section has their lengths."""
    fsdp_dialect: FsdpDialect = TRAINER
    """This is its tool's, once that is known."""
    model_named_at: Statement | None = None
    """This names the checkpoint. `--model` replaces it only if its own name says a quantization."""
    launch_notes: list[str] = field(default_factory=list)
    """A tool's writer says here what the keys that it wrote require."""

    @property
    def is_from_file(self) -> bool:
        """Return whether there is a job file, and not only the configs that `init` was given."""
        return bool(self.keys.statements.keys() - {"deepspeed"})

    @property
    def variables(self) -> Keys:
        """Return the environment variables that the job is started with."""
        return variable_keys(self.launcher.variables, self.launcher.keys.document)

    def put(self, key: str, entry: Entry) -> None:
        """Put an entry under a scenario key. The first value for a key stands."""
        self.draft.put(key, *entry)

    def put_nonempty(self, key: str, entry: Entry) -> None:
        """Put an entry unless it is zero or empty, which is how tools turn a setting off."""
        if entry.value:
            self.put(key, entry)

    def put_if(self, switch: Entry, key: str, value: object) -> None:
        """Put `value` under a scenario key if the switch is on."""
        if switch.value:
            self.put(key, switch.derive(value))

    def gap(
        self,
        key: Statement | str,
        reason: str,
        memory: str,
        *,
        settle: str = "",
        settled_by: Sequence[str] = (),
        extremes: Sequence[Overrides] = (),
        phases: Sequence[str] = (),
        at_most: int | None = None,
    ) -> None:
        """Record a doubt about a key of the user's. `Gap` says what the arguments mean."""
        self.draft.gaps.append(
            Gap(
                key=key if isinstance(key, str) else key.name,
                reason=reason,
                memory=memory,
                settle=settle,
                settled_by=tuple(settled_by),
                extremes=tuple(extremes),
                phases=tuple(phases),
                at_most=at_most,
            )
        )

    def refusal(self, name: str, message: str) -> ScenarioError:
        """Return an error at the key's statement, or under its name if the job leaves it out."""
        stated = self.keys.find(name)
        return stated.error(message) if stated else ScenarioError(message, name)

    def warn(self, message: str) -> None:
        """Warn of a likely mistake whose effect the answer already includes."""
        self.draft.warnings.append(message)

    def note(self, message: str) -> None:
        """Say how the files were read, where that cannot change the answer."""
        self.draft.notes.append(message)

    def retired_keys(self, release: str = "") -> Iterator[str]:
        """Yield the stated keys that only older releases have, or those that start as `release`."""
        retired = self.keys.table.retired if self.keys.table else {}
        stated = (name for name in self.keys.statements if name in retired)
        return (name for name in stated if retired[name].startswith(release))

    def put_model(self, *names: str) -> str:
        """Put the model that a Hub name or path states, and return what to say if that fails."""
        stated = self.keys.find(*names)
        self.model_named_at = self.model_named_at or stated
        if self.draft.get("model.source") is not None:
            return ""
        if not stated:
            return f"there is no {names[0]}"
        name, origin = str(stated.value).strip(), f"read from {stated.place}"
        path, is_hub_name = self.files.find(name, is_model=True), _HUB_NAME.fullmatch(name)
        if path and (path / "config.json").is_file():
            self.draft.put("model.source", path, origin)
        elif preset := loaded_preset(name):
            self.draft.put("model.source", preset, origin)
        elif path or is_hub_name:
            self.draft.put("model.source", path or hub.PREFIX + name, origin)
        elif unknown := first_unknown(name):
            return f"{stated.place} depends on {unknown}"
        return f"{stated.place} is {readable(name)}, which is not on this machine"

    def put_quantization(self) -> None:
        """Put what a quantized checkpoint's name says. Call this once the adapters are put."""
        stated = self.model_named_at
        if not stated or not (named := quantization_named(str(stated.value))):
            return
        key, what = "model.frozen_dtype", f"the checkpoint is quantized ({named.label})"
        if not any(name.startswith("model.lora") for name in self.draft.entries):
            self.gap(stated, f"{what}, which can be trained only through adapters", "either")
            return
        self.draft.entries[key] = Entry(named.dtype, f"derived from {stated.place}")
        if not named.is_exact:
            reason = f"{what} in a format that is not modelled, and is taken as {named.dtype}"
            self.gap(stated, reason, "more", settled_by=[key], extremes=[{key: "bf16"}])

    def put_cluster(
        self, why_no_model: str, size: LaunchSize | None = None, *, starts_ranks: bool = False
    ) -> None:
        """Put the cluster, and raise an error that asks for a missing model or rank count.

        `size` is what the tool's own keys imply, and counts only if the launcher states none,
        or if the tool `starts_ranks` itself, as one on Ray does.
        """
        launched = launch_size(self.launcher, self.accelerate)
        is_known = launched.ranks.value or (launched.nodes.value and launched.per_node.value)
        if size and starts_ranks:
            launched = size
        elif size and not is_known:
            launched = launched._replace(ranks=size.ranks, nodes=size.nodes)
        why_no_ranks = put_launch_size(self.draft, launched) or "the job does not say"
        if (named := self.launcher.slurm.get("device")) and not self.draft.get("cluster.device"):
            self._put_device(named)
        questions = []
        if self.draft.get("model.source") is None and not self.draft.get("model.layers"):
            questions.append(
                f"Which model is it ({why_no_model})? Give --model a preset, a config.json or "
                "hf://org/name."
            )
        if self.draft.get("cluster.ranks") is None:
            questions.append(f"How many GPUs ({why_no_ranks})? Give --ranks.")
        if questions:
            raise ScenarioError(" ".join(questions), file=str(self.files.main))
        self.model  # noqa: B018 - a name that the Hub does not answer for is reported here

    def _put_device(self, named: Entry) -> None:
        like = presets_like(named.value)
        if len(like) == 1:
            self.put("cluster.device", named.derive(like[0]))
        elif like:
            self.draft.put("cluster.device", like[0], f"assumed, for {named.value}")
            self.note(
                f"Which {named.value} is it? {like[0]} is assumed; --device names another, "
                f"such as {like[1]}."
            )
        else:
            message = f"Which device is {named.value}? No preset has that name; give --device."
            raise ScenarioError(message, file=str(self.files.main))

    @cached_property
    def model(self) -> Model:
        """Return the model without its adapters."""
        try:
            source = self.draft.get("model.source")
            return load_model(
                self.draft.data(Path())["model"] if source is None else source, Path()
            )
        except ScenarioError as error:
            error.message += " (--model gives the model another way)"
            raise

    @property
    def blocks(self) -> int:
        """Return the number of transformer blocks."""
        return len(self.model.layers)

    @property
    def has_experts(self) -> bool:
        """Return whether the model is a mixture of experts."""
        return any(tensor.is_expert for tensor in self.model.tensors)

    def in_sequences(self, samples: Entry) -> Entry:
        """Return the sequences in a batch of so many samples."""
        if not self.has_pairs:
            return samples
        return Entry(2 * samples.value, f"{samples.derive(0).origin}; a pair is two sequences")

    def degree(self, axis: str) -> int:
        """Return the draft's degree along an axis of `parallel`, or 1."""
        return int(self.draft.get(f"parallel.{axis}") or 1)

    def put_degree(self, axis: str, entry: Entry) -> None:
        """Put a parallel degree if the job states it."""
        if entry.is_stated:
            self.put(f"parallel.{axis}", entry)

    @property
    def data_ranks(self) -> int:
        """Return the data-parallel size, or raise an error if the other degrees do not fit."""
        ranks: int = self.draft.get("cluster.ranks")
        split = self.degree("tensor") * self.degree("pipeline") * self.degree("context")
        if ranks % split:
            raise ScenarioError(
                f"tensor x pipeline x context is {split}, which does not divide {ranks} ranks; "
                "--ranks sets them",
                file=str(self.files.main),
            )
        return ranks // split

    def accumulation_for(self, total: Entry, micro_batch: int, *names: str) -> Entry:
        """Return the accumulation steps that give the global batch `total`, which `names` state."""
        each, left = divmod(total.value, micro_batch * self.data_ranks)
        if left:
            message = (
                f"a global batch of {total.value} is no multiple of the batch of {micro_batch} x "
                f"{self.data_ranks} data-parallel ranks; change it, or --ranks"
            )
            raise self.refusal(next(filter(self.keys.has, names), names[0]), message)
        return total.derive(each)

    def streams(self, why: str) -> Entry:
        """Put that all samples are joined and cut into rows, and return that as the batching."""
        self.put("data.packing", Entry("stream", f"derived: {why}"))
        return Entry("pack", f"derived: {why}")

    def put_length(self, length: Entry, name: str, batching: Entry) -> None:
        """Put the length at which the key `name` cuts samples, and how they are batched.

        Call this once the parallel degrees are put, since they bound the shortest sequence.
        """
        self.put("data.batching", batching)
        if self.has_engine:
            return
        self.put("training.sequence_length", length)
        key = self.keys.find(name.removeprefix("--")) or name.removeprefix("--")
        if length.value is None:
            reason = "the job sets no limit on a sample's length"
            lengths = ["data.lengths"] if batching.value in ("pad", "padding-free") else []
            self.gap(key, reason, "either", settled_by=["training.sequence_length", *lengths])
        elif batching.value in ("pad", "padding-free"):
            shortest = self.degree("tensor") * self.degree("context")
            shortest *= (
                2 if self.degree("context") > 1 else 1
            )  # A ring cuts each rank's part in two.
            self.gap(
                key,
                "the samples are not packed and their lengths are unknown, so each is taken at "
                "the limit",
                "less",
                settle="Give their lengths, as in --set data.lengths=lengths.txt.",
                settled_by=["data.lengths"],
                extremes=[{"training.sequence_length": shortest}],
            )
