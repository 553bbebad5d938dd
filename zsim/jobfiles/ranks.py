"""The cluster that a launcher asks for."""

from typing import NamedTuple

from zsim.io.errors import counted
from zsim.jobfiles.draft import Draft, Entry
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.launchers import Launcher, variable_keys
from zsim.jobfiles.shell.unknown import first_unknown

_OPEN = Entry(None, "assumed")
_ONE_NODE = Entry(1, "assumed")
_ALL_DEVICES = ("auto", "gpu", "all", "-1")


class Size(NamedTuple):
    """Any of the three may be open."""

    ranks: Entry = _OPEN
    nodes: Entry = _OPEN
    per_node: Entry = _OPEN


def size_of(launcher: Launcher, accelerate: Keys) -> Size:
    keys, slurm = launcher.keys, launcher.slurm
    variables = variable_keys(launcher.variables, keys.home)
    devices = _listed(variables, "CUDA_VISIBLE_DEVICES") or slurm.get("gpus_per_node", _OPEN)
    if launcher.name == "torchrun":
        per_node = _count(keys, "nproc_per_node", _ONE_NODE, devices)
        return Size(nodes=_count(keys, "nnodes", _ONE_NODE), per_node=per_node)
    if accelerate.has("num_processes"):
        return Size(
            _count(accelerate, "num_processes"), _count(accelerate, "num_machines", _ONE_NODE)
        )
    if launcher.name == "deepspeed":
        return _deepspeed_size(keys, devices)
    if launcher.name == "srun":
        nodes = _count(keys, "nodes", slurm.get("nodes", _ONE_NODE))
        if keys.has("ntasks_per_node"):
            return Size(nodes=nodes, per_node=_count(keys, "ntasks_per_node"))
        return Size(_count(keys, "ntasks", slurm.get("ntasks", _OPEN)), nodes)
    if launcher.name == "python" and not variables.has("NGPU"):
        return Size(Entry(1, "derived from a start without a launcher"), _ONE_NODE)
    per_node = _count(variables, "NPROC_PER_NODE", _count(variables, "NGPU", devices))
    return Size(nodes=_count(variables, "NNODES", _ONE_NODE), per_node=per_node)


def _deepspeed_size(keys: Keys, devices: Entry) -> Size:
    if (stated := keys.find("include")) and not first_unknown(str(stated.value)):
        slots = [host.partition(":")[2] for host in str(stated.value).split("@")]
        origin = f"derived from {stated.place}"
        ranks = sum(len(each.split(",")) for each in slots) if all(slots) else None
        return Size(Entry(ranks, origin), Entry(len(slots), origin))
    nodes = _count(keys, "num_nodes", _OPEN if keys.has("hostfile", "include") else _ONE_NODE)
    return Size(nodes=nodes, per_node=_count(keys, "num_gpus", devices, devices))


def _count(keys: Keys, name: str, default: Entry = _OPEN, all_devices: Entry = _OPEN) -> Entry:
    if not (stated := keys.find(name)):
        return default
    if unknown := first_unknown(text := str(stated.value)):
        return Entry(None, f"{stated.place} depends on {unknown}")
    if text.lower() in _ALL_DEVICES:
        return all_devices
    if (most := text.partition(":")[2]).isdigit():  # An elastic range of nodes.
        return Entry(int(most), f"read from {stated.place}")
    return keys.count(name)


def _listed(keys: Keys, name: str) -> Entry | None:
    if (stated := keys.find(name)) and not first_unknown(stated.value):
        return Entry(len(stated.value.split(",")), f"derived from {stated.place}")
    return None


def put_size(draft: Draft, size: Size) -> str:
    """A rank count that the draft has already stands. Gives the reason if there is still none."""
    ranks, nodes, per_node = size
    if nodes.value and per_node.value:
        product = per_node.gives(nodes.value * per_node.value)
        ranks = product._replace(origin=f"{product.origin}, on {counted(nodes.value, 'node')}")
    elif nodes.value and ranks.value:
        per_node = (nodes if nodes.is_stated else ranks).gives(-(-ranks.value // nodes.value))
    draft.put("cluster.ranks", *ranks)
    given = draft.get("cluster.ranks")
    if per_node.value and given and ranks.value not in (None, given):
        # A job on one node may use only part of it, so it does not tell a node's size.
        is_kept = nodes.value > 1 and given % min(given, per_node.value) == 0
        each = (
            f"{min(given, per_node.value)} GPUs, as there" if is_kept else "the device's usual GPUs"
        )
        draft.notes.append(
            f"The job has {counted(ranks.value, 'rank')} on {counted(nodes.value, 'node')}. With "
            f"--ranks {given}, has a node {each}? If not, set cluster.ranks_per_node."
        )
        per_node = per_node if is_kept else _OPEN
    elif nodes.is_stated and nodes.value and given and not per_node.value:
        per_node = nodes.gives(-(-given // nodes.value))
    if per_node.value:
        draft.put("cluster.ranks_per_node", min(per_node.value, given or 1), per_node.origin)
    return next((entry.origin for entry in size if entry.value is None and entry.is_stated), "")
