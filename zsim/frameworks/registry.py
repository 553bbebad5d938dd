"""The frameworks that a scenario can name."""

from zsim.frameworks import ddp, deepspeed, fsdp, fsdp1, generic, megatron, torch_zero
from zsim.frameworks.framework import Framework

FRAMEWORKS: dict[str, Framework] = {
    module.FRAMEWORK.name: module.FRAMEWORK
    for module in (generic, ddp, torch_zero, fsdp, fsdp1, deepspeed, megatron)
}
