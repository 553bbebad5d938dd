"""YAML and JSON text as plain data, with the line that each key is on."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from zsim.io.errors import ScenarioError
from zsim.io.files import parse_json
from zsim.io.yaml_text import parse_yaml

_LINES_OF_JSON_UP_TO = 100_000


def parse_document(
    text: str, file: str | None = None, repeated: dict[str, int] | None = None
) -> tuple[Any, dict[str, int]]:
    """Return the data of a YAML or JSON text, and the line number of every dotted key.

    A repeated key is an error, unless `repeated` is there to take its line. The last then counts.
    """
    if text.lstrip().startswith("{") and text.lstrip()[1:].lstrip().startswith('"'):
        with suppress(ScenarioError):  # YAML reads more than JSON does, and words the faults.
            data = parse_json(text, file)
            small = len(text) <= _LINES_OF_JSON_UP_TO
            return data, parse_yaml(text.replace("\t", " "), file, repeated)[1] if small else {}
    return parse_yaml(text, file, repeated)


class _Representer(SafeRepresenter):
    def represent_sequence(self, tag: Any, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, isinstance(sequence, tuple))


def dump_document(data: Mapping[str, Any]) -> str:
    """Return the data as YAML, with its keys in their order and each tuple on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(data), text := io.StringIO())
    return text.getvalue()
