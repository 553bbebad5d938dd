"""One job as it is being read, and the steps that every tool's reader shares."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from zsim.hardware.names import presets_like
from zsim.io.errors import ScenarioError
from zsim.jobfiles.documents import JobFiles
from zsim.jobfiles.draft import Draft, Entry
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.launchers import Launcher
from zsim.jobfiles.ranks import Size, put_size, size_of
from zsim.jobfiles.shell.unknown import first_unknown, shown
from zsim.model.model import Model
from zsim.model.presets import PRESETS, preset_on_hub
from zsim.model.readers import hub
from zsim.model.readers.sources import load_model

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass
class Reading:
    files: JobFiles
    keys: Keys
    """The training program's flags, over its config file."""
    program: list[str]
    """Its name and subcommand, such as `trl sft`; empty for a config file alone."""
    launcher: Launcher
    accelerate: Keys
    """accelerate's flags, over its config file."""
    draft: Draft
    has_pairs: bool = False
    """A sample is a chosen and a rejected answer, and so two sequences."""
    launch_notes: list[str] = field(default_factory=list)
    """What the keys that were written need."""

    def put(self, key: str, entry: Entry) -> None:
        self.draft.put(key, *entry)

    def put_model(self, *names: str) -> str:
        """From a Hub name or a path. Gives the reason if neither can be used."""
        if self.draft.get("model.source") is not None:
            return ""
        if not (stated := self.keys.find(*names)):
            return f"there is no {names[0]}"
        name, origin = str(stated.value).strip(), f"read from {stated.place}"
        path, is_hub_name = self.files.find(name, is_model=True), _HUB_NAME.fullmatch(name)
        if path and (path / "config.json").is_file():
            self.draft.put("model.source", path, origin)
        elif preset := name if name in PRESETS else preset_on_hub(name):
            self.draft.put("model.source", preset, origin)
        elif path or is_hub_name:
            self.draft.put("model.source", path or hub.PREFIX + name, origin)
        elif unknown := first_unknown(name):
            return f"{stated.place} depends on {unknown}"
        return f"{stated.place} is {shown(name)}, which is not on this machine"

    def settle(self, why_no_model: str, size: Size | None = None) -> None:
        """Puts the cluster, and asks for the model and the rank count if they are still open."""
        launched = size_of(self.launcher, self.accelerate)
        if size and not (
            launched.ranks.value or (launched.nodes.value and launched.per_node.value)
        ):
            launched = launched._replace(ranks=size.ranks, nodes=size.nodes)
        why_no_ranks = put_size(self.draft, launched) or "the job does not say"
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
            self.put("cluster.device", named.gives(like[0]))
        elif like:
            self.draft.put("cluster.device", like[0], f"assumed, for {named.value}")
            self.draft.notes.append(
                f"Which {named.value} is it? {like[0]} is assumed; --device names another, "
                f"such as {like[1]}."
            )
        else:
            message = f"Which device is {named.value}? No preset has that name; give --device."
            raise ScenarioError(message, file=str(self.files.main))

    @cached_property
    def model(self) -> Model:
        """Without adapters."""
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
        return sum(1 for segment in self.model.segments if segment.is_block)

    @property
    def has_experts(self) -> bool:
        return any(tensor.is_expert for tensor in self.model.tensors)

    def degree(self, axis: str) -> int:
        return int(self.draft.get(f"parallel.{axis}") or 1)

    def put_degree(self, axis: str, entry: Entry) -> None:
        if entry.is_stated:
            self.put(f"parallel.{axis}", entry)

    @property
    def data_ranks(self) -> int:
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
        """From a global batch, which `names` state."""
        each, left = divmod(total.value, micro_batch * self.data_ranks)
        if left:
            message = (
                f"a global batch of {total.value} is no multiple of the batch of {micro_batch} x "
                f"{self.data_ranks} data-parallel ranks; change it, or --ranks"
            )
            stated = self.keys.find(*names)
            raise stated.error(message) if stated else ScenarioError(message, names[0])
        return total.gives(each)

    def put_length(self, length: Entry, name: str) -> None:
        if length.value is None:
            self.draft.notes.append(
                f"How long are the sequences? The job has no {name}; set training.sequence_length."
            )
        self.put("training.sequence_length", length)

    def warn_of(self, features: Mapping[str, str], keys: Keys | None = None) -> None:
        """`features` says, for keys that change memory or time, what zsim does not model."""
        keys = keys or self.keys
        for name, what in features.items():
            if keys.is_on(name) and (stated := keys.find(name)):
                self.draft.warnings.append(
                    f"zsim does not model {what}: simulated without {stated.place}."
                )
