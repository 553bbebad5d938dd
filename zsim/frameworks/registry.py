"""The frameworks that a scenario can name."""

from zsim.frameworks import ddp, deepspeed, fsdp1, fsdp2, generic, megatron, zero1
from zsim.frameworks.framework import Framework
from zsim.io.schema import choose
from zsim.scenario.settings import Settings

FRAMEWORKS: dict[str, Framework] = {
    module.FRAMEWORK.name: module.FRAMEWORK
    for module in (generic, ddp, zero1, fsdp2, fsdp1, deepspeed, megatron)
}


def framework_of(settings: Settings) -> Framework:
    """Return the framework that the scenario names, however it is spelt."""
    return FRAMEWORKS[
        choose(settings.sharding.framework, FRAMEWORKS, "framework", "sharding.framework")
    ]
