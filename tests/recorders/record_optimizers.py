"""Records float64 trajectories of torch.optim as tests/data/optimizers.json. Needs torch."""

import json
import math
from pathlib import Path
from unittest import mock

import torch

SHAPES = [(3, 4), (4, 2)]
GROUPS = [{"lr": 0.02, "weight_decay": 0.1}, {"lr": 0.005, "weight_decay": 0.0}]
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "sgd-momentum": lambda groups: torch.optim.SGD(groups, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "muon": lambda groups: torch.optim.Muon(groups, momentum=0.9),
}


def flat(tensors):
    return torch.cat([t.detach().flatten() for t in tensors]).tolist()


def record(make):
    """Eight steps with clipping, a schedule and a loss scaler. The third step overflows."""
    torch.manual_seed(0)
    weights = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in SHAPES]
    optimizer = make([{"params": [w], **group} for w, group in zip(weights, GROUPS, strict=True)])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 2, math.sqrt(2 / (done + 1)))
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    start, steps = flat(weights), []
    for step in range(1, 9):
        gradients = [torch.randn_like(w) * step / 20 for w in weights]
        if step == 3:
            gradients[1][0, 0] = math.inf
        optimizer.zero_grad()
        scaler.scale(sum((w * g).sum() for w, g in zip(weights, gradients, strict=True))).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() > scale:
            schedule.step()
        steps.append(
            {"gradient": flat(gradients), "weights": flat(weights), "scale": scaler.get_scale()}
        )
    return {"start": start, "steps": steps}


if __name__ == "__main__":
    # Muon would orthogonalize in bf16, which no tolerance of 1e-12 survives.
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        runs = {name: record(make) for name, make in OPTIMIZERS.items()}
    recording = {"torch": torch.__version__, "shapes": SHAPES, "groups": GROUPS, "runs": runs}
    (Path(__file__).parents[1] / "data" / "optimizers.json").write_text(json.dumps(recording))
