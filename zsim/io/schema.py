"""The parts that every input's schema is made of, and pydantic's errors in our words."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    RootModel,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from zsim.io import units
from zsim.io.errors import ScenarioError, suggestion

MOST_BYTES = 4096 * units.TIB
"""The largest size of one allocation, which keeps every sum within 64 bits."""
_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Index = Annotated[int, Field(ge=0), BeforeValidator(units.parse_count), _NUMBER_OR_TEXT]
Count = Annotated[int, Field(gt=0), BeforeValidator(units.parse_count), _NUMBER_OR_TEXT]
Positive = Annotated[float, Field(gt=0), BeforeValidator(units.parse_number), _NUMBER_OR_TEXT]
Large = Annotated[float, Field(gt=0), BeforeValidator(units.parse_large_number), _NUMBER_OR_TEXT]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(units.parse_number), _NUMBER_OR_TEXT]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(units.parse_number), _NUMBER_OR_TEXT]
Bytes = Annotated[
    int, Field(ge=0, le=MOST_BYTES), BeforeValidator(units.parse_bytes), _NUMBER_OR_TEXT
]
Capacity = Annotated[
    int, Field(gt=0, le=MOST_BYTES), BeforeValidator(units.parse_bytes), _NUMBER_OR_TEXT
]
Seconds = Annotated[float, Field(ge=0), BeforeValidator(units.parse_seconds), _NUMBER_OR_TEXT]
Bandwidth = Annotated[
    float, Field(gt=0), BeforeValidator(units.parse_bandwidth), WithJsonSchema({"type": "string"})
]
ONE_OR_MORE = BeforeValidator(
    lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=str | list[str]
)
Patterns = Annotated[tuple[str, ...], ONE_OR_MORE]


class Section(BaseModel):
    """A mapping in a user's file. A field's docstring is its line in the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn a short form, such as a preset's name, into the mapping it stands for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        value = cls.expand(value)
        if not isinstance(value, Mapping):
            return value
        is_free_text, stated = _free_text(cls), {}
        for key, item in value.items():
            if key == "$schema":  # For editors.
                continue
            if key not in is_free_text:
                raise ScenarioError(f"unknown key; {suggestion(str(key), is_free_text)}", str(key))
            if item is not None:
                stated[key] = (
                    item.strip() if isinstance(item, str) and not is_free_text[key] else item
                )
        return stated

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core: Any, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        schema = handler(core)
        own = handler.resolve_ref_schema(schema)
        if "expand" in vars(cls):
            own["type"] = ["object", "string"]
        for key, text in descriptions(cls).items():
            own["properties"][key]["description"] = text
        return schema

    def stated(self, field: str) -> bool:
        """Return whether the user gave this key, and did not leave it to its default."""
        return field in self.model_fields_set


@cache
def descriptions(section: type[Section]) -> dict[str, str]:
    """Return the docstring of each field that has one. It parses source, so no run calls it."""
    found = {}
    for each in reversed(section.__mro__[: section.__mro__.index(Section)]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(each))).body
        for pair in pairwise(getattr(definition, "body", ())):
            match pair:
                case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = inspect.cleandoc(text)
    return {key: text for key, text in found.items() if key in section.model_fields}


@cache
def _free_text(section: type[Section]) -> dict[str, bool]:
    """Return for each key whether blanks around its value count, as in a tensor's name."""
    return {
        key: field.annotation in (str, str | None) for key, field in section.model_fields.items()
    }


S = TypeVar("S", bound=BaseModel)


def parse(section: type[S], value: Any, key: str = "") -> S:
    """Validate `value`, found under `key`, and report its first fault as a ScenarioError."""
    try:
        return section.model_validate(value)
    except ValidationError as failure:
        error = failure.errors()[0]
    path = [key, *map(str, error["loc"])]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ScenarioError):
        path.append(cause.key or "")
        message = cause.message
    elif cause:
        message = str(cause)
    elif error["type"] == "missing":
        message = "this key is required"
    else:
        wanted = "keys with values" if error["type"] == "model_type" else error["msg"]
        wanted = wanted.removeprefix("Input should be ")
        message = f"must be {wanted}, not {error['input']!r:.60}"
    raise ScenarioError(message, ".".join(filter(None, path)) or None)


def parse_value(kind: Any, value: Any, key: str) -> Any:
    """Validate one value that comes from no file, such as a flag's."""
    return parse(_model_of(kind), value, key).root


@cache
def _model_of(kind: Any) -> type[RootModel[Any]]:
    # pydantic's own cache is weak, so it would build the model again after each collection.
    return RootModel[kind]


def choose(value: object, choices: Iterable[str], what: str, key: str | None = None) -> str:
    """Return the choice that `value` names, whatever its letter case and separators."""
    by_spelling = {choice.replace("_", "-"): choice for choice in choices}
    spelling = str(value).strip().lower().replace("_", "-").replace(" ", "-")
    if spelling not in by_spelling:
        hint = suggestion(spelling, by_spelling.values())
        raise ScenarioError(f"unknown {what} {value!r}; {hint}", key)
    return by_spelling[spelling]


def one_of(what: str, *choices: str) -> Any:
    """Return the annotation of a string that must name one of `choices`."""
    return BeforeValidator(
        lambda value: choose(value, choices, what),
        json_schema_input_type=Annotated[str, WithJsonSchema({"enum": list(choices)})],
    )


def readable_up_to(latest: int) -> Any:
    """Return the annotation of a format version, which refuses any after `latest`."""

    def check(version: int) -> int:
        if version > latest:
            raise ValueError(
                f"this zsim reads up to version {latest}; upgrade it to read {version}"
            )
        return version

    return AfterValidator(check)
