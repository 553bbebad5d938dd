"""Writes the reference's tables from the code, and the plots: `python -m docs.generate`."""

import subprocess
import sys
from collections.abc import Iterator
from itertools import groupby
from textwrap import wrap
from typing import get_args

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo
from typer.main import get_group

import zsim
from docs.blocks import DOCS, Row, fill, markdown_table
from zsim.api.reference import named_presets
from zsim.cli.app import app
from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.schema import Section, descriptions
from zsim.io.units import format_bandwidth, format_bytes, parse_bandwidth
from zsim.model.precision import Precision
from zsim.model.readers.inline import Inventory, ParameterCount, Sizes
from zsim.model.readers.sources import Adapted
from zsim.model.transforms.lora import Lora
from zsim.partition.choice import STRATEGIES
from zsim.report.charts.catalogue import PLOTS
from zsim.report.charts.owners import owners_side_by_side
from zsim.report.images import draw_all, image_bytes
from zsim.scenario.optimizer import GroupSection
from zsim.scenario.options import Options
from zsim.scenario.settings import Settings
from zsim.simulation.run import simulate
from zsim.verification.faults import FAULTS

_NAMES_WIDTH = 110
PRESETS = ("gpt2", "qwen2.5-0.5b", "llama-3-8b", "llama-3-70b", "mixtral-8x7b")


def section_in(annotation: object) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def default_of(field: FieldInfo) -> str:
    """As a user would write it."""
    if field.is_required():
        return "required"
    if type(field.default) is float:
        needs_unit = BeforeValidator(parse_bandwidth) in field.metadata
        return format_bandwidth(field.default) if needs_unit else f"{field.default:g}"
    return str(field.default).lower() if isinstance(field.default, int | str) else ""


def key_rows(section: type[Section], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in section.model_fields.items():
        yield f"`{prefix}{name}`", default_of(field), descriptions(section).get(name, "")
        inner = section_in(field.annotation)
        if inner and inner is not section and name != "inter_node":
            rows = key_rows(inner, f"{prefix}{name}.")
            # A group's hyperparameters and a precision's parts only matter once it is written out.
            yield from ((k, "" if inner in (GroupSection, Precision) else d, m) for k, d, m in rows)


def keys(*sections: tuple[type[Section], str]) -> str:
    rows = [row for section, prefix in sections for row in key_rows(section, prefix)]
    return markdown_table(("Key", "Default", "Meaning"), rows)


def option_rows(options: type[Options], prefix: str = "") -> Iterator[Row]:
    for name, field in options.model_fields.items():
        if isinstance(field.default, Options):
            yield from option_rows(type(field.default), f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`", "modelled", descriptions(options).get(name, "")
    for status, reasons in (
        ("no effect", options.ignored),
        ("no effect, with a note", options.inert),
        ("left out, as a gap", options.unmodelled),
        ("refused", options.refused),
    ):
        for reason, same in groupby(reasons, reasons.get):
            names = ", ".join(f"`{prefix}{name}`" for name in same)
            yield from ((some.rstrip(","), status, reason) for some in wrap(names, _NAMES_WIDTH))


def options_table() -> str:
    headers = ("Option", "Status", "Meaning or reason")
    return "\n\n".join(
        f"### Options of `{name}`\n\nFollowing {framework.follows}.\n\n"
        + markdown_table(headers, option_rows(framework.options))
        for name, framework in FRAMEWORKS.items()
    )


def flags_table() -> str:
    """A flag that means the same to several commands has one row."""
    commands: dict[tuple[str, str], list[str]] = {}
    for name, command in get_group(app).commands.items():
        for flag in command.params:
            if flag.param_type_name == "option":
                value = "" if flag.is_flag else f" {flag.metavar or 'N'}"
                spellings = ", ".join(f"`{spelling}{value}`" for spelling in flag.opts)
                commands.setdefault((spellings, flag.help), []).append(name)
    rows = [(flag, ", ".join(names), meaning) for (flag, meaning), names in commands.items()]
    return markdown_table(("Flag", "Commands", "Meaning"), sorted(rows))


def presets_tables() -> str:
    presets = named_presets()
    models = [(f"`{row['name']}`", f"{row['parameters']:,}") for row in presets["models"]]
    devices = [
        (
            f"`{row['name']}`",
            format_bytes(row["memory_bytes"]),
            f"{row['peak_flops'] / 1e12:,.1f}",
            format_bandwidth(row["intra_node_bandwidth"]),
        )
        for row in presets["devices"]
    ]
    headers = ("Device", "Memory", "16-bit TFLOP/s", "Link inside a node")
    return "\n\n".join(
        (markdown_table(("Model", "Parameters"), sorted(models)), markdown_table(headers, devices))
    )


def imbalance_table() -> str:
    rows = []
    for model in PRESETS:
        for ranks in (8, 64, 512):
            table = zsim.simulate(
                {"model": model, "cluster": {"ranks": ranks}, "sharding": {"partition": "greedy"}}
            ).partitions
            rows.append((model, ranks, *(f"{value:.2f}" for value in table.state_imbalance)))
    return markdown_table(("Model", "Ranks", *table.partition), rows)


def traffic_table() -> str:
    job, rows = zsim.load(DOCS.parent / "scenarios/owners.yaml"), []
    for partition in ("greedy", "slice", "bucket-slice"):
        row = [f"`{partition}`"]
        for ranks in (2, 8):
            changed = job.replace({"sharding.partition": partition, "cluster.ranks": ranks})
            traffic = zsim.simulate(changed).traffic
            seconds = traffic.seconds.groupby(traffic.op != "reduce_scatter").sum()
            row += [f"{1e3 * each:.1f}" for each in seconds]
        rows.append(row)
    heads = [f"{what}, {ranks} ranks" for ranks in (2, 8) for what in ("Gradients", "Parameters")]
    return markdown_table(("Partition", *heads), rows)


def demo_output() -> str:
    command = [sys.executable, "-m", "zsim", "run", "scenarios/llama-3-8b-zero.yaml"]
    lines = subprocess.check_output(command, text=True, cwd=DOCS.parent).splitlines()
    return "\n".join(["```text", *lines, "```"])


def pages() -> dict[str, dict[str, str]]:
    forms = [(form, "model.") for form in (Sizes, Inventory, ParameterCount, Adapted)]
    rules = [(f"`{name}`", strategy.__doc__) for name, strategy in STRATEGIES.items()]
    faults = [(f"`{name}`", fault.description) for name, fault in FAULTS.items()]
    return {
        "../README.md": {"demo": demo_output()},
        "reference.md": {
            "flags": flags_table(),
            "keys": keys((Settings, "")),
            "model keys": keys(*forms, (Lora, "model.lora.")),
            "presets": presets_tables(),
            "options": options_table(),
            "strategies": markdown_table(("Name", "Rule"), rules),
            "imbalance": imbalance_table(),
            "traffic": traffic_table(),
            "faults": markdown_table(("Fault", "Mistake"), faults),
        },
    }


def draw_images() -> None:
    scenarios = DOCS.parent / "scenarios"
    demo, job = (zsim.load(scenarios / name) for name in ("llama-3-8b-zero.yaml", "owners.yaml"))
    maps = [
        (name, simulate(job.replace({"sharding.partition": name})))
        for name in ("greedy", "round-robin", "slice")
    ]
    plots = {name: PLOTS[name](simulate(demo)) for name in ("timeline", "memory")}
    for name, charts in (plots | {"owners": owners_side_by_side(maps)}).items():
        (DOCS / f"{name}.png").write_bytes(image_bytes(draw_all(charts), ".png"))


if __name__ == "__main__":
    for page, blocks in pages().items():
        fill(page, blocks)
    draw_images()
