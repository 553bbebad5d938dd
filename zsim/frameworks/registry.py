"""The frameworks that a scenario can name."""

from zsim.frameworks import ddp, deepspeed, fsdp, generic, megatron, torch_zero
from zsim.frameworks.framework import Framework

FRAMEWORKS: dict[str, Framework] = {
    module.FRAMEWORK.name: module.FRAMEWORK
    for module in (generic, ddp, torch_zero, fsdp, deepspeed, megatron)
}
