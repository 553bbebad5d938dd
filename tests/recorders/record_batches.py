"""Record what the real Trainer does with samples of varying length.

    python record_batches.py ../data/lengths/batches.json
    python record_batches.py ../data/lengths/evaluation.json

The file's cases hold the settings; their measured fields are replaced in place.
It needs torch, transformers, accelerate, trl and datasets, and no GPU.
"""

import argparse
import gc
import gzip
import json
import statistics
import tempfile
import weakref
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from trl import SFTConfig, SFTTrainer

Case = dict[str, Any]

SEEDS = 16
PAD, WORD = 0, 1
LIBRARIES = ("torch", "transformers", "accelerate", "trl", "datasets")
TINY = {"layers": 1, "hidden": 8, "heads": 1, "kv_heads": 1, "ffn": 8, "vocab": 8}


def read_lengths(path: Path) -> list[int]:
    packed = path.parent.with_name(f"{path.name}.gz")
    return [int(line) for line in gzip.decompress(packed.read_bytes()).split()]


def make_dataset(lengths: list[int]) -> datasets.Dataset:
    rows: list[np.ndarray] = [np.full(length, WORD, dtype=np.int32) for length in lengths]
    return datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = WordLevel({"<pad>": PAD, "word": WORD, "<eos>": 2}, unk_token="word")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="<pad>", eos_token="<eos>"
    )


def make_model(sizes: Case) -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        num_hidden_layers=sizes["layers"],
        hidden_size=sizes["hidden"],
        num_attention_heads=sizes["heads"],
        num_key_value_heads=sizes["kv_heads"],
        intermediate_size=sizes["ffn"],
        vocab_size=sizes["vocab"],
        attn_implementation="sdpa",
    )
    return transformers.LlamaForCausalLM(config)


def make_sft_trainer(case: Case, lengths: list[int], scratch: str) -> SFTTrainer:
    """A trainer that has truncated or packed the samples, and chosen its collator."""
    batching, limit = case["batching"], case["sequence_length"]
    config = SFTConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        num_train_epochs=1,
        max_length=limit,
        per_device_train_batch_size=case["micro_batch"],
        gradient_accumulation_steps=case["accumulation"],
        packing=batching == "pack",
        padding_free=batching == "padding-free",
        pad_to_multiple_of=limit if batching == "pad-full" else None,
        train_sampling_strategy="group_by_length" if case["grouped"] else "random",
    )
    return SFTTrainer(
        make_model(TINY),
        config,
        train_dataset=make_dataset(lengths),
        processing_class=make_tokenizer(),
    )


def shard(loader: DataLoader, rank: int, ranks: int, seed: int) -> DataLoader:
    """One rank's loader, with the settings that the Trainer gives accelerate."""
    torch.manual_seed(seed)  # The grouped sampler draws from the global generator.
    return prepare_data_loader(
        loader,
        num_processes=ranks,
        process_index=rank,
        use_seedable_sampler=True,
        data_seed=seed,
    )


def count_epoch(trainer: SFTTrainer, loader: DataLoader, ranks: int, seed: int) -> dict[str, int]:
    """Count the tokens of the tensors that the collator hands to every rank."""
    computed, delivered = [], 0
    for rank in range(ranks):
        own = shard(loader, rank, ranks, seed)
        batches = [batch["input_ids"] for batch in own]
        computed.append([ids.numel() for ids in batches])
        delivered += sum(int((ids != PAD).sum()) for ids in batches)

    tokens = np.array(computed)  # ranks x micro-batches
    starts = np.arange(0, tokens.shape[1], trainer.args.gradient_accumulation_steps)
    steps = trainer.set_initial_training_values(trainer.args, own)[-1]
    if steps != len(starts):
        raise RuntimeError(f"The Trainer plans {steps} steps, and the loader gives {len(starts)}.")
    real = sum(len(row["input_ids"]) for row in loader.dataset)
    return {
        "steps": steps,
        "real_tokens": real,
        "repeated_tokens": delivered - real,
        "computed_tokens": int(tokens.sum()),
        "largest_micro_batch_tokens": int(tokens.max()),
        "slowest_tokens_per_step": int(np.add.reduceat(tokens, starts, axis=1).max(axis=0).sum()),
        "slowest_tokens_per_micro_batch": int(tokens.max(axis=0).sum()),
    }


def make_loader(trainer: SFTTrainer) -> DataLoader:
    """The Trainer's loader before sharding, over rows held as arrays for speed."""
    return DataLoader(
        list(trainer.train_dataset.with_format("numpy")),
        batch_size=trainer.args.per_device_train_batch_size,
        sampler=trainer._get_train_sampler(),
        collate_fn=trainer.data_collator,
        drop_last=trainer.args.dataloader_drop_last,
    )


def record_batches(case: Case, folder: Path, scratch: str) -> Case:
    trainer = make_sft_trainer(case, read_lengths(folder / case["lengths"]), scratch)
    loader = make_loader(trainer)
    epochs = [count_epoch(trainer, loader, case["ranks"], seed) for seed in range(SEEDS)]
    columns = {name: [epoch[name] for epoch in epochs] for name in epochs[0]}
    return {
        "observed": {name: round(statistics.mean(values)) for name, values in columns.items()},
        "spread": {name: round(statistics.stdev(values)) for name, values in columns.items()},
    }


class LiveBytes(TorchDispatchMode):
    """Follows the bytes of every storage that an operator makes, until it is freed."""

    def __init__(self, resting: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.known = {tensor.untyped_storage().data_ptr() for tensor in resting}
        self.live = self.peak = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.add(leaf.untyped_storage())
        return result

    def add(self, storage: torch.UntypedStorage) -> None:
        address, size = storage.data_ptr(), storage.nbytes()
        if size and address not in self.known:
            self.known.add(address)
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self.remove, address, size)

    def remove(self, address: int, size: int) -> None:
        self.known.discard(address)
        self.live -= size


def make_evaluator(case: Case, folder: Path, scratch: str) -> transformers.Trainer:
    lengths = [case["sequence_length"]] * case["samples"]
    if case["lengths"]:
        listed = read_lengths(folder / case["lengths"])[: case["samples"]]
        lengths = [min(length, case["sequence_length"]) for length in listed]
    arguments = transformers.TrainingArguments(
        output_dir=scratch,
        use_cpu=True,
        bf16=True,
        disable_tqdm=True,
        per_device_eval_batch_size=case["micro_batch"],
        use_cache=case["kv_cache"],
    )
    return transformers.Trainer(
        make_model(case["model"]).to(torch.bfloat16),
        arguments,
        data_collator=transformers.DataCollatorForSeq2Seq(make_tokenizer()),
        eval_dataset=make_dataset(lengths),
        compute_metrics=(lambda prediction: {}) if case["keeps_logits"] else None,
    )


def record_evaluation(case: Case, folder: Path, scratch: str) -> Case:
    trainer = make_evaluator(case, folder, scratch)
    with LiveBytes([*trainer.model.parameters(), *trainer.model.buffers()]) as counter:
        trainer.evaluate()
    return {"peak_bytes": counter.peak}


RECORDERS: dict[str, Callable[[Case, Path, str], Case]] = {
    "batches": record_batches,
    "evaluation": record_evaluation,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the cases of a file again.")
    parser.add_argument("file", type=Path, help="batches.json or evaluation.json")
    path: Path = parser.parse_args().file
    if path.stem not in RECORDERS:
        parser.error("the file must be named batches.json or evaluation.json")
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    print({name: version(name) for name in LIBRARIES})

    cases: list[Case] = json.loads(path.read_text())
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            case.update(RECORDERS[path.stem](case, path.parent, scratch))
        gc.collect()
        print(case["id"], flush=True)
    path.write_text("[\n" + ",\n".join(json.dumps(case) for case in cases) + "\n]\n")


if __name__ == "__main__":
    main()
