"""`zsim schema`."""

from zsim.cli.common import print_json


def schema() -> None:
    """Print the scenario file's JSON Schema, for editors."""
    from zsim.scenario.settings import Settings

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    described = Settings.model_json_schema()
    described["properties"]["$schema"] = {"type": "string", "description": "For editors."}
    print_json(dialect | described | {"title": "zsim scenario"})
