"""Record Megatron-Core's memory at start-up, in an update, in a save and in a resume.

Usage: python record_megatron_saves.py FUSED_ADAM.py OUT.json

It needs CPU torch and megatron-core. FUSED_ADAM.py is `pytorch/optimizers/fused_adam.py` of an
unpacked (not installed) transformer-engine wheel, which runs with an empty kernel. The ranks meet
over loopback gloo. All tensors are on the CPU, and each storage is booked where Megatron asked for
it: on the device, on the host, or in pinned blocks. Buffers inside gloo and NCCL are not seen.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import io
import json
import os
import sys
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import record_megatron_parallel as mesh
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelSaveStrategyWrapper,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Json = dict[str, Any]
WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"
SPACES = ("device", "host", "pinned")
MODEL = {"layers": 4, "hidden": 128, "heads": 4, "kv_heads": 4, "ffn": 352, "vocab": 640}
MODEL |= {"gated_mlp": True, "tied_embeddings": False}
BUCKETS = {"overlap_grad_reduce": True, "bucket_size": 150_000}
OFFLOAD = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}
OFFLOAD |= {"optimizer_offload_fraction": 1.0}
PART = OFFLOAD | {"optimizer_offload_fraction": 0.4}
CASES: list[tuple[str, int, Json, Json]] = [
    *(
        (mode, world, options, {})
        for mode in (
            "dp_reshardable",
            "dp_zero_gather_scatter",
            "fully_reshardable",
            "fully_reshardable_mem_efficient",
        )
        for world, options in ((4, {}), (2, BUCKETS), (2, OFFLOAD))
    ),
    ("fully_reshardable", 4, {}, {"pp": 2, "virtual_stages": 2}),
    ("fully_reshardable", 4, {}, {"ep": 2}),
    ("dp_reshardable", 2, {"use_distributed_optimizer": False}, {}),
    ("dp_reshardable", 2, PART, {}),
    ("dp_reshardable", 4, PART | BUCKETS | {"grad_reduce_in_fp32": False}, {}),
    ("dp_reshardable", 4, PART, {"ep": 2}),
    ("dp_reshardable", 2, PART | {"use_precision_aware_optimizer": False}, {}),
]


class Ledger(TorchDispatchMode):
    """Adds up the live storages of each space. A result lies where its operands do."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: str | None = None
        self.spaces: dict[int, str] = {}
        self.live: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self.phases: Json = {}

    def space_of(self, tensor: Tensor) -> str:
        return self.spaces.get(id(tensor.untyped_storage()), "host")

    def book(self, owner: Any, size: int, space: str) -> None:
        if size and id(owner) not in self.spaces:
            self.spaces[id(owner)] = space
            self._add(space, size)
            weakref.finalize(owner, self._release, id(owner), size)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.peak = self.live.copy()
        yield
        gc.collect()
        self.phases[name] = {space: [self.peak[space], self.live[space]] for space in SPACES}

    def _add(self, space: str, size: int) -> None:
        self.live.update({space: size, "host": size} if space == "pinned" else {space: size})
        self.peak |= self.live

    def _release(self, key: int, size: int) -> None:
        self._add(self.spaces.pop(key), -size)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace != "c10d" and not func._schema.is_mutable:
            given = {self.space_of(t) for t in tree_leaves(args) if isinstance(t, Tensor)}
            space = self.asked or ("device" if "device" in given else "host")
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and not tensor.is_meta:
                    self.book(tensor.untyped_storage(), tensor.untyped_storage().nbytes(), space)
        return result


class PretendedDevice(TorchFunctionMode):
    """Makes CPU tensors answer, and move, as if those booked on the device were there."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        is_plain = bool(args) and type(args[0]) in (Tensor, torch.nn.Parameter)
        on_device = is_plain and self.ledger.space_of(args[0]) == "device"
        if func == Tensor.is_cuda.__get__:
            return on_device
        if func == Tensor.device.__get__ and on_device:
            return torch.device("cuda", 0)
        if func is Tensor.type and len(args) == 1 and on_device:
            return func(*args).replace("torch.", "torch.cuda.")
        if name == "pin_memory":
            return self._in("pinned", args[0].clone)
        where = name if name in ("cpu", "cuda") else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            where, args = args[1], (args[0], *args[2:])
        if where is None or str(where) == "meta":
            return func(*args, **kwargs)
        space = "device" if str(where).startswith("cuda") else "host"
        if name in ("cpu", "cuda", "to"):
            dtype = kwargs.get("dtype") or next((a for a in args if type(a) is torch.dtype), None)
            moves = on_device != (space == "device")
            return self._in(space, args[0].to, dtype or args[0].dtype, copy=moves)
        space = "pinned" if kwargs.pop("pin_memory", False) else space
        return self._in(space, func, *args, **kwargs | {"device": "cpu"})

    def _in(self, space: str, func: Any, *args: Any, **kwargs: Any) -> Any:
        self.ledger.asked = space
        try:
            return func(*args, **kwargs)
        finally:
            self.ledger.asked = None


def fused_adam(path: str) -> Any:
    """Load Transformer Engine's optimizer alone, with its own imports replaced."""
    unused = type("Unused", (), {})
    engine = mock.MagicMock(Float8Tensor=unused, QuantizedTensor=unused)
    engine.multi_tensor_applier = lambda *_: None

    def importer(name: str, scope: Any, local: Any, names: Any, level: int) -> Any:
        is_own = level or name.startswith("transformer_engine")
        return engine if is_own else __import__(name, scope, local, names, level)

    module = sys.modules["fused_adam"] = ModuleType("fused_adam")  # A save pickles the class.
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": importer}
    exec(compile(Path(path).read_text(), path, "exec"), vars(module))
    return module.FusedAdam


@contextlib.contextmanager
def watched(adam: Any) -> Iterator[Ledger]:
    ledger, stream, save, load = Ledger(), mock.Mock(), torch.save, torch.load

    def save_and_book(value: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        save(value, file, *args, **kwargs)
        if isinstance(file, io.BytesIO):
            ledger.book(file, file.tell(), "host")

    def load_and_book(file: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, io.BytesIO):
            ledger.book(file, len(file.getvalue()), "host")
        value = load(file, *args, **kwargs)
        for storage in (t.untyped_storage() for t in tree_leaves(value) if isinstance(t, Tensor)):
            ledger.book(storage, storage.nbytes(), "host")
        return value

    def settled(collective: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> None:
            collective(*args, **kwargs)
            time.sleep(0.1)  # A gloo thread lets go of a finished payload late.

        return call

    patches = {
        "torch.save": save_and_book,
        "torch.load": load_and_book,
        "torch.distributed.gather": settled(dist.gather),
        "torch.distributed.all_gather": settled(dist.all_gather),
        "torch.distributed.scatter": settled(dist.scatter),
        "torch.cuda.current_device": lambda: "cuda",
        "torch.cuda.synchronize": lambda: None,
        "torch.cuda.Stream": lambda *_, **__: stream,
        "torch.cuda.current_stream": lambda: stream,
        "torch.cuda.stream": contextlib.nullcontext,
        "megatron.core.tensor_parallel.random._get_cuda_rng_state": lambda *_, **__: None,
        "megatron.core.tensor_parallel.random._set_cuda_rng_state": lambda *_, **__: None,
        f"{WRITER}._get_write_results_queue": mp.get_context("fork").Queue,  # Spawning is slow.
        "megatron.core.optimizer.Adam": adam,
        "megatron.core.optimizer.USING_PYTORCH_OPTIMIZER": False,
        "megatron.core.optimizer.is_te_min_version": lambda _: True,
        "megatron.core.optimizer.optimizer_config.is_te_min_version": lambda _: True,
        "megatron.core.optimizer.distrib_optimizer.Adam": adam,
        "megatron.core.optimizer.distrib_optimizer.HAVE_APEX_OR_TE": True,
        "megatron.core.optimizer.distrib_optimizer.USING_TE_OPTIMIZER": True,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(PretendedDevice(ledger))
        stack.enter_context(ledger)
        mesh.rng.initialize_rng_tracker(inference_rng_tracker=True)
        yield ledger


def case_of(mode: str, world: int, options: Json, degrees: Json) -> Json:
    options = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True} | options
    case = {"mode": mode, "world": world, "options": options, "model": MODEL}
    case |= {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "etp": 1, "virtual_stages": 1} | degrees
    if case["ep"] > 1:
        case["model"] = MODEL | {"experts": 4, "experts_per_token": 2}
    return case


def build(case: Json, ledger: Ledger) -> tuple[list[Any], Any]:
    """Make the model and the optimizer, in the training script's order."""
    layers = {"position_embedding_type": "none", "normalization": "RMSNorm"}
    case = case | {"megatron": case["options"] | layers | {"add_bias_linear": False}}
    case |= {"dtype": "bf16", "sequence_parallel": False, "recompute": "none", "sequence_length": 2}
    wrap = mesh.Float16Module
    with mock.patch.object(mesh, "Float16Module", lambda *args: on_device(wrap(*args))):
        chunks = mesh.make_chunks(case, mesh.make_config(case))
    gc.collect()
    with ledger.phase("init"):
        options = mesh.options_for(OptimizerConfig, case) | mesh.precision(case)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-4, **options), chunks)
    return chunks, optimizer


def on_device(model: Any) -> Any:
    for parameter in model.parameters():
        parameter.data = parameter.data.cuda()
    return model


def state_dict(case: Json, chunks: list[Any], optimizer: Any, is_loading: bool) -> Json:
    metadata = {
        "distrib_optim_sharding_type": case["mode"].removesuffix("_mem_efficient"),
        "distrib_optim_fully_reshardable_mem_efficient": case["mode"].endswith("_mem_efficient"),
        "chained_optim_avoid_prefix": True,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    models = (chunk.module.sharded_state_dict(metadata=metadata) for chunk in chunks)
    state = {f"model{number}": model for number, model in enumerate(models)}
    own = optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    return state | {"optimizer": own}


def train_and_save(case: Json, ledger: Ledger, folder: Path) -> None:
    chunks, optimizer = build(case, ledger)
    for _ in range(2):
        with ledger.phase("update"):
            optimizer.zero_grad()
            optimizer.step()
    with ledger.phase("save"):
        strategy = FullyParallelSaveStrategyWrapper(
            serialization.get_default_save_sharded_strategy(),
            parallel_state.get_data_parallel_group(with_context_parallel=True),
        )
        dist_checkpointing.save(state_dict(case, chunks, optimizer, False), str(folder), strategy)


def resume(case: Json, ledger: Ledger, folder: Path) -> None:
    chunks, optimizer = build(case, ledger)
    with ledger.phase("resume"):
        loaded = dist_checkpointing.load(state_dict(case, chunks, optimizer, True), str(folder))
        for number, chunk in enumerate(chunks):
            chunk.module.load_state_dict(loaded[f"model{number}"])
        optimizer.load_state_dict(loaded.pop("optimizer"))
        del loaded


def run_rank(rank: int, case: Json, adam: Any, scratch: Path) -> None:
    store, limit = (scratch / "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", store, limit, world_size=case["world"], rank=rank)
    parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=case["pp"],
        virtual_pipeline_model_parallel_size=mesh.virtual_size(case),
        expert_model_parallel_size=case["ep"],
    )
    torch.serialization.add_safe_globals([adam, torch.optim.AdamW])  # Offload saves their names.
    seen: Json = {}
    for job in (train_and_save, resume):
        with watched(adam) as ledger:
            try:
                job(case, ledger, scratch / "saved")
            except KeyError:
                if case["options"].get("use_precision_aware_optimizer", True):
                    raise
                ledger.phases["resume"] = "KeyError"
        seen = ledger.phases | seen
    (scratch / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()


def record(case: Json, adam: Any) -> Json:
    """Add, for each rank, phase and space, the peak and the bytes that are live at the end."""
    with tempfile.TemporaryDirectory() as folder:
        scratch, world = Path(folder), case["world"]
        (scratch / "saved").mkdir()
        mp.start_processes(run_rank, (case, adam, scratch), nprocs=world, start_method="fork")
        ranks = [json.loads((scratch / f"{rank}.json").read_text()) for rank in range(world)]
    return case | {"ranks": ranks}


def main(adam_path: str, out_path: str) -> None:
    adam = fused_adam(adam_path)
    gc.freeze()
    versions = {name: version(name) for name in ("torch", "megatron-core")}
    cases = [record(case_of(*case), adam) for case in CASES]
    text = json.dumps({"versions": versions, "cases": cases}, separators=(",", ":"))
    Path(out_path).write_text(text + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
