"""Strategies that users write: a Python function, or one that a flag names as FILE.py:FUNCTION."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from zsim.io.errors import ScenarioError, suggestion
from zsim.io.files import read_text
from zsim.partition.explicit import checked
from zsim.partition.ownership import OwnershipMap
from zsim.partition.strategies import PartitionRequest

KEY = "sharding.partition"
_CODE = re.compile(r"(?P<file>.+\.py)(:(?P<function>[^:/\\]*))?", re.IGNORECASE)
_MOST_NAME = 40


class UserStrategy:
    """This is a user's function from tensors and a rank count to owners, with its short name.

    It is asked each question once, so all studies of a job see one map, however slow it is.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function_name(function)
        self.log: list[OwnershipMap] | None = None
        """If this is a list, each map that is asked for is added to it."""
        self._maps: dict[object, OwnershipMap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def __repr__(self) -> str:
        return str(self.function) if isinstance(self.function, FileFunction) else self.name

    def logging(self) -> "UserStrategy":
        """Return a copy that gives the same maps, and keeps a `log` of them."""
        copy = UserStrategy(self.function)
        copy.log, copy._maps = [], self._maps
        return copy

    def load(self) -> Callable[..., Any]:
        """Return the function itself, after running its file if it has one."""
        return self.function.load() if isinstance(self.function, FileFunction) else self.function

    def map_for(self, request: PartitionRequest) -> OwnershipMap:
        """Return the function's map, or raise a `ScenarioError` with the user's file and line."""
        if (question := (request.tensors, request.sharded, request.ranks)) not in self._maps:
            self._maps[question] = self._ask(request)
        if self.log is not None and self._maps[question] not in self.log:
            self.log.append(self._maps[question])
        return self._maps[question]

    def _ask(self, request: PartitionRequest) -> OwnershipMap:
        file, line = _definition(self.load())
        shown = self.function.shown(file) if isinstance(self.function, FileFunction) else file
        try:
            owners = self.function(request.sharded, request.ranks)
        except (Exception, SystemExit) as error:
            raised_at = _last_line(error, file)
            usage = "" if raised_at else "; a strategy takes (tensors, ranks)"
            message = f"{self.name} {_fault(error)}{usage}"
            raise ScenarioError(message, KEY, shown, raised_at or line) from error
        try:
            return OwnershipMap(request.ranks, checked(owners, request, KEY))
        except ScenarioError as error:
            message = f"in what {self.name} returned, {error.message}"
            raise ScenarioError(message, KEY, shown, line) from None


@dataclass(frozen=True, repr=False)
class FileFunction:
    """This function is in a file. It carries the source, so that any process can run it."""

    file: str
    """This is the path as the user typed it."""
    name: str
    path: Path
    source: str

    def __repr__(self) -> str:
        return f"{self.file}:{self.name}"

    def __call__(self, *arguments: Any) -> Any:
        function = self.load()
        with _as_script(self.path):
            return function(*arguments)

    def shown(self, file: str | None) -> str | None:
        """Return a file's path, as the user typed it if it is this function's."""
        return self.file if file in (None, str(self.path)) else file

    def load(self) -> Callable[..., Any]:
        """Run the file, once in each process, and return the function."""
        try:
            defined = vars(_module(self.path, self.source))
        except (Exception, SystemExit) as error:
            message, line = f"the file {_fault(error)}", _last_line(error, str(self.path))
            if isinstance(error, SyntaxError) and not line:
                message, line = f"not Python: {error.msg}", error.lineno
            raise ScenarioError(message, KEY, self.file, line) from error
        if callable(function := defined.get(self.name)):
            return function  # type: ignore[no-any-return]
        own = [
            name
            for name, value in defined.items()
            if inspect.isfunction(value) and value.__globals__ is defined and name[0] != "_"
        ]
        hint = suggestion(self.name, own) if own else "a strategy takes (tensors, ranks)"
        raise ScenarioError(f"the file has no function {self.name!r}; {hint}", KEY, self.file)


def names_code(value: object) -> bool:
    """Return whether a value names a Python file, or a function in one."""
    return isinstance(value, str | Path) and bool(_CODE.fullmatch(str(value).strip()))


def from_flag(value: Any) -> Any:
    """Return the strategy that FILE.py:FUNCTION names, and any other value as it is.

    Only what the user typed may come here, never what a file says.
    """
    if not (isinstance(value, str) and (match := _CODE.fullmatch(value.strip()))):
        return value
    if not match["function"]:
        raise ScenarioError(f"name the function too, as in {match['file']}:FUNCTION", KEY)
    path = Path(os.path.expanduser(match["file"]))  # noqa: PTH111 - never raises
    source = read_text(path)
    return UserStrategy(FileFunction(match["file"], match["function"], path.absolute(), source))


def from_function(value: Any) -> Any:
    """Return the strategy of a function, and any other value as it is."""
    return UserStrategy(value) if callable(value) else value


def function_name(function: Any) -> str:
    """Return a short name for tables and plots, such as `last` or `spread(width=2)`."""
    if isinstance(function, FileFunction):
        return function.name
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        named = (f"{key}={_argument(value)}" for key, value in function.keywords.items())
        inner, arguments = function_name(function.func), [*map(_argument, function.args), *named]
        full = f"{inner}({', '.join(arguments)})"
        return full if len(full) <= _MOST_NAME else f"{inner}(...)"
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _argument(value: object) -> str:
    return function_name(value) if callable(value) else repr(value)


@cache
def _module(path: Path, source: str) -> ModuleType:
    module = ModuleType(f"zsim_strategy_{len(sys.modules)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look for their module there.
    with _as_script(path):
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _as_script(path: Path) -> Iterator[None]:
    """Let the file import its neighbours, and keep what it prints out of zsim's answer."""
    sys.path.insert(0, folder := str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


def _definition(function: Any) -> tuple[str | None, int | None]:
    """Return the file and line at which a function, or an object's `__call__`, is defined."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (None, None)


def _last_line(error: BaseException, file: str | None) -> int | None:
    frames = traceback.walk_tb(error.__traceback__)
    return [None, *(line for frame, line in frames if frame.f_code.co_filename == file)][-1]


def _fault(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({'' if error.code is None else repr(error.code)})"
    return f"raised {type(error).__name__}: {error}".removesuffix(": ")
