"""Logs and traces in the real tools' layouts, with times from a plain latency and bandwidth law."""

RANKS, LATENCY, BUS_RATE = 16, 150e-6, 40e9
SIZES = [0, *(2**n for n in range(10, 32))]


def bus_factor(op, ranks=RANKS):
    return 1 if op == "broadcast" else (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


def true_seconds(op, size):
    return LATENCY + bus_factor(op) * size / BUS_RATE


def nccl_log(layout, op="all_reduce", sizes=SIZES):
    """`old` has an error column and only the columns its op needs; `srun` has no header."""
    reduction, root = "sum" * ("reduce" in op), "0" * (op == "broadcast")
    lines = [f"# Collective test starting: {op}_perf"] * (layout == "new") + ["# nThread 1 nGpus 1"]
    lines += [
        f"#  Rank {r:2} Pid 7 on node{r // 8} device {r % 8} [0x10] A100-SXM4-40GB"
        for r in range(RANKS)
    ]
    if layout in ("new", "srun"):
        reduction, root = reduction or "none", root or "-1"
    lines = lines * (layout != "srun") + ["node0:7:7 [0] NCCL INFO Bootstrap : Using eth0"]
    for size in sizes:
        seconds = true_seconds(op, size)
        time = f"{seconds * 1e6:.{1 if seconds < 0.01 else 0}f}"
        figures = f"{time} {size / seconds / 1e9:.2f} {bus_factor(op) * size / seconds / 1e9:.2f}"
        wrong = "0" if layout in ("new", "srun") else "2e-07"
        call = f"{size} {size // 4} float {reduction} {root}"
        lines.append(f"  {call} {figures} {wrong} 99999 9.99 9.99 {wrong}")
    tag = {"mpirun": "[1,0]<stdout>:", "srun": " 0: "}.get(layout, "")
    return "".join(f"{tag}{line}\n" for line in lines)


def profiler_trace(layout):
    """One all-gather of 1,000 halves per rank, taking 70 us, and again after a wait."""

    def event(category, name, start, duration, **details):
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "ts": start,
            "dur": duration,
            "tid": 1,
            "args": details,
        }

    events = [event("user_annotation", "ProfilerStep#3", 0, 250_000)]
    for start, duration in ((100, 900), (5000, 70)):
        shapes = {"Input Dims": [[10, 100]], "Input type": ["c10::Half"]}
        if layout == "gloo":
            events.append(event("user_annotation", "gloo:all_gather", start, duration, **shapes))
        elif layout == "old":
            events += [
                event("user_annotation", "nccl:_all_gather_base", start, 20, **shapes),
                event("cuda_runtime", "cudaLaunchKernel", start + 5, 5, correlation=start),
                event("kernel", "ncclKernel_SendRecv", start + 40, duration, correlation=start),
            ]
        else:
            sizes = {"Collective name": "_allgather_base", "In msg nelems": 1000, "Group size": 4}
            events.append(
                event("kernel", "ncclDevKernel_AllGather", start, duration, dtype="Half", **sizes)
            )
    backend = "gloo" if layout == "gloo" else "nccl"
    return {"distributedInfo": {"backend": backend, "world_size": 4}, "traceEvents": events}
