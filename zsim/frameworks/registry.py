"""The frameworks that a scenario can name."""

from zsim.frameworks import ddp, generic, torch_zero

FRAMEWORKS = {m.FRAMEWORK.name: m.FRAMEWORK for m in (generic, ddp, torch_zero)}
