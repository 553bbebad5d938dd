"""Puts a plan's nodes and GPUs wherever the launch states them."""

from zsim.io.errors import counted
from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.launch.script_editing import SBATCH
from zsim.jobfiles.launchers import variable_keys
from zsim.jobfiles.reading import Reading


def resize(reading: Reading, plan: Plan) -> list[str]:
    """Gives the note that says the size."""
    ranks, per_node = plan["cluster.ranks"], plan["cluster.ranks_per_node"]
    nodes, launcher = plan.job.cluster.nodes, reading.launcher
    if plan.changes("cluster."):
        variables = variable_keys(launcher.variables, launcher.keys.home)
        for keys, sizes in (
            (launcher.keys, {"nnodes": nodes, "nproc_per_node": per_node}),
            (launcher.keys, {"num_nodes": nodes, "num_gpus": per_node}),
            (reading.accelerate, {"num_machines": nodes, "num_processes": ranks}),
            (
                variables,
                {} if launcher.keys.stated else {"NNODES": nodes, "NPROC_PER_NODE": per_node},
            ),
        ):
            for name in filter(keys.has, sizes):
                keys.set(sizes[name], name)
        _resize_allocation(reading, plan)
    was_one_node = plan.before.get("cluster.ranks") == plan.before.get("cluster.ranks_per_node")
    more = " Give each node their number, its rank and the first node's address."
    size = f"{counted(nodes, 'node')} of {counted(per_node, 'GPU')}"
    return [f"Launch it on {size}.{more if nodes > 1 and was_one_node else ''}"]


def _resize_allocation(reading: Reading, plan: Plan) -> None:
    """Slurm starts a task for each GPU, or else as many on each node as before."""
    slurm, cluster = reading.launcher.slurm, plan.job.cluster
    sizes = {"nodes": cluster.nodes, "gpus_per_node": cluster.ranks_per_node}
    if reading.launcher.name == "srun":
        sizes |= {"ntasks_per_node": cluster.ranks_per_node, "ntasks": cluster.ranks}
    elif {"nodes", "ntasks"} <= slurm.keys():
        sizes["ntasks"] = max(1, slurm["ntasks"].value // slurm["nodes"].value) * cluster.nodes
    for name in sizes.keys() & slurm.keys():
        reading.files.documents[0].edits[SBATCH + name,] = sizes[name]
