"""Record the memory of real saves, resumes and state dicts, on four CPU ranks over gloo.

Usage: python record_resumes.py OUT.json

It needs torch, accelerate and deepspeed. A CPU has one pool of memory, so moving a tensor between
host and device costs nothing there. Where that copy is the point, the recorder makes it or counts
it, and the function says so.
"""

import ctypes
import gc
import json
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer

RANKS, WIDTH, LAYERS = 4, 1000, 12
CPU = torch.device("cpu")


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(action):
    """Return the peak of resident memory above its level before `action`, and what stays."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    _result = action()
    return {"peak": resident("VmHWM") - before, "kept": resident("VmRSS") - before}


def network(frozen=0):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model[:frozen].requires_grad_(False)
    return model


def train(model, optimizer):
    model(torch.ones(2, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def sharded(generation, mesh=None, frozen=0, **options):
    """Return a model with one unit for each layer, and its optimizer."""
    model = network(frozen)
    if generation == 1:
        policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=CPU, **options
        )
    else:
        for module in (*model, model):
            fsdp.fully_shard(module, mesh=mesh or DeviceMesh("cpu", range(RANKS)))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def one_file(generation, folder):
    """Save and resume through accelerate's own functions, and take a plain full state dict."""
    from accelerate.utils import fsdp_utils

    plugin = SimpleNamespace(
        fsdp_version=generation,
        state_dict_type=fsdp.StateDictType.FULL_STATE_DICT,
        state_dict_config=fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True),
        optim_state_dict_config=fsdp.FullOptimStateDictConfig(offload_to_cpu=True, rank0_only=True),
    )
    accelerator = SimpleNamespace(
        num_processes=RANKS,
        process_index=dist.get_rank(),
        is_main_process=dist.get_rank() == 0,
        is_fsdp2=generation == 2,
        wait_for_everyone=dist.barrier,
    )

    def save():
        fsdp_utils.save_fsdp_model(plugin, accelerator, model, folder)
        fsdp_utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)

    def resume():
        fsdp_utils.load_fsdp_model(plugin, accelerator, model, folder)
        fsdp_utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)

    def state_dict():
        if generation == 1:
            return model.state_dict()
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    model, optimizer = sharded(generation)
    train(model, optimizer)
    figures = {"state_dict": measure(state_dict)}
    # FSDP1 frees or reuses a buffer once it has moved it to the host, so a move must be a copy.
    handle, move = fsdp._flat_param.FlatParamHandle, fsdp._flat_param.FlatParamHandle.flat_param_to
    copies = mock.patch.object(handle, "flat_param_to", lambda *a, **k: move(*a, **k, copy=True))
    cpu = torch.Tensor.clone if generation == 1 else torch.Tensor.cpu
    with mock.patch.object(fsdp_utils, "logger"), copies, mock.patch("torch.Tensor.cpu", cpu):
        figures["save"] = measure(save)
        model, optimizer = sharded(generation)
        with mock.patch.object(torch, "load", wraps=torch.load) as load:
            figures["resume"] = measure(resume)
    paths = (call.args[0] for call in load.call_args_list if isinstance(call.args[0], str))
    return figures | {"read": sum(map(os.path.getsize, paths))}


def from_other_ranks(saved_on, folder):
    """Count the bytes of every tensor that a distributed checkpoint of weights loads."""
    group, mesh = dist.new_group(range(saved_on)), DeviceMesh("cpu", range(saved_on))
    if dist.get_rank() < saved_on:
        dcp.save(sharded(2, mesh)[0].state_dict(), checkpoint_id=folder, process_group=group)
    state, sizes, real = sharded(2)[0].state_dict(), [], torch.load

    def load(*args, **kwargs):
        sizes.append((tensor := real(*args, **kwargs)).nbytes)
        return tensor

    with mock.patch.object(torch, "load", load):
        figures = measure(lambda: dcp.load(state, checkpoint_id=folder))
    return figures | {"read": sum(sizes), "largest": max(sizes)}


def zero_redundancy(folder):
    """Count the state held after a resume and a step. `to` copies what was loaded, as on a GPU."""
    model, path, real = network(), f"{folder}/zero.pt", torch.Tensor.to

    def state_bytes():
        states = (*optimizer.state.values(), *optimizer.optim.state.values())
        tensors = (t for state in states if state for t in state.values() if t.dim())
        return sum({t.data_ptr(): t.nbytes for t in tensors}.values())

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    train(model, optimizer)
    figures = {"trained": state_bytes()}
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), path)
    dist.barrier()
    for way, to in (("device", real), ("host", lambda *a, **k: real(*a, **k, copy=True))):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        state = torch.load(path)
        with mock.patch.object(torch.Tensor, "to", to):
            optimizer.load_state_dict(state)
        train(model, optimizer)
        figures[way] = state_bytes()
    return figures


def pinned_by_fsdp1():
    """List the blocks that an offloaded model with frozen layers asks to have pinned."""
    blocks = []

    def pin(tensor):
        blocks.append(tensor.nbytes)
        return tensor

    with mock.patch.object(torch.Tensor, "pin_memory", pin), torch.no_grad():
        model, _ = sharded(1, frozen=LAYERS // 2, cpu_offload=fsdp.CPUOffload(True))
        fsdp._runtime_utils._lazy_init(model, model)
    return blocks


def deepspeed_save(stage, folder):
    """Count the bytes on which a save with frozen layers, or a 16-bit gather, calls `cpu`."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # All traffic stays on gloo.
    model, real = network(frozen=LAYERS // 2), torch.Tensor.cpu
    zero = {"stage": stage, "reduce_bucket_size": WIDTH**2}
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config | {"zero_optimization": zero}
    )
    engine.backward(engine(torch.ones(2, WIDTH, dtype=torch.bfloat16)).sum())
    engine.step()

    def to_host(action):
        sizes = []

        def cpu(tensor):
            sizes.append(tensor.nbytes if tensor.numel() >= WIDTH else 0)
            return real(tensor)

        with mock.patch.object(torch.Tensor, "cpu", cpu):
            action()
        return sum(sizes)

    figures = {
        "save": to_host(lambda: engine.save_checkpoint(folder, "all")),
        "save_without_frozen": to_host(
            lambda: engine.save_checkpoint(folder, "trained", exclude_frozen_parameters=True)
        ),
    }
    if stage == 3:
        figures["gather"] = to_host(engine._zero3_consolidated_16bit_state_dict)
    return figures


def record(rank, folder, out):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(LOCAL_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for generation in (1, 2):  # Imports and first calls take memory of their own.
        one_file(generation, folder)
    own = {f"fsdp{generation}": one_file(generation, folder) for generation in (1, 2)}
    own |= {f"saved_on_{n}": from_other_ranks(n, f"{folder}/{n}") for n in (4, 3, 2, 1)}
    own |= {"zero": zero_redundancy(folder), "pinned": pinned_by_fsdp1()}
    own |= {f"stage_{n}": deepspeed_save(n, f"{folder}/stage{n}") for n in (1, 2, 3)}
    ranks = [None] * RANKS
    dist.all_gather_object(ranks, own)
    if rank == 0:
        versions = {name: version(name) for name in ("torch", "accelerate", "deepspeed")}
        cases = {name: [each[name] for each in ranks] for name in own}
        Path(out).write_text(json.dumps({"versions": versions, "cases": cases}) + "\n")


if __name__ == "__main__":
    # Large blocks go back to the system when they are freed, so resident memory follows tensors.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        mp.spawn(record, (scratch, sys.argv[1]), RANKS)
