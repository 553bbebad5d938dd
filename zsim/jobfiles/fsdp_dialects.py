"""The tools on Trainer read an `fsdp_config` differently, each by the releases that it runs on."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class FsdpDialect:
    """This is what a tool does under FSDP, beside what its table of keys says."""

    table: str
    """This names the table of its `fsdp_config`, which has the defaults."""
    switch: str = "fsdp"
    """This key turns FSDP on."""
    reads_only_words: bool = False
    """If true, only `auto_wrap` and `offload` among the words of `fsdp` turn those on."""
    wraps_ends: bool = True
    """If true, FSDP2 makes units of the embedding and the head, as accelerate 1.16 does."""
    packs_in_floats: bool = False
    """If true, the tool itself packs 4-bit weights in floats, which FSDP can shard."""
    recomputes_once: bool = False
    """If true, the tool may turn its own recomputation off where FSDP's is on."""
    muon_gather: str | None = None
    """Its Muon assembles the matrices this way, if not as PyTorch's does."""


TRAINER = FsdpDialect(table="fsdp_trainer")
TRAINER_5_6 = FsdpDialect(table="fsdp_trainer_5_6", reads_only_words=True, wraps_ends=False)
"""This is transformers 5.6 on accelerate 1.11."""
LLAMA_FACTORY = replace(TRAINER_5_6, packs_in_floats=True)
SWIFT = replace(TRAINER, recomputes_once=True)
AXOLOTL = FsdpDialect(
    table="fsdp_axolotl",
    switch="fsdp_config",
    wraps_ends=False,
    packs_in_floats=True,
    recomputes_once=True,
    muon_gather="all-to-all",
)
