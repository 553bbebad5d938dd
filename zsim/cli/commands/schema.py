"""`zsim schema`."""

from zsim.cli.common import print_json


def schema() -> None:
    """Print the scenario file's JSON Schema, for editors."""
    from zsim.scenario.settings import Settings

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print_json(dialect | Settings.model_json_schema() | {"title": "zsim scenario"})
