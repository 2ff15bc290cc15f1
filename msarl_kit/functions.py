"""A task that uses the model's own function calling, so an instruct model needs no warm start."""

import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from transformers.utils import get_json_schema

from rollout import Tags, Task
from sandbox import Result

_TYPES: dict[str, Any] = dict(
    string=str, integer=int, number=int | float, boolean=bool, array=list, object=dict
)
_FORM = '{"name": "...", "arguments": {...}}'


def function_task(functions: Sequence[Callable[..., Any]], **fields: Any) -> Task:
    """The tools are functions with type hints and Google-style docstrings. `fields` are Task's."""
    by_name = {function.__name__: function for function in functions}
    schemas = {name: get_json_schema(function) for name, function in by_name.items()}

    def respond(call: str) -> Any:
        try:
            name, arguments = _read(call, schemas)
            inspect.signature(by_name[name]).bind(**arguments)
            output = by_name[name](**arguments)
        except Exception as error:  # the model chose the arguments, so it is the one to be told
            return _failure(error)
        return _await_output(output) if inspect.isawaitable(output) else _as_text(output)

    defaults: dict[str, Any] = dict(
        call=Tags("<tool_call>", "</tool_call>"),
        reply=Tags("<tool_response>", "</tool_response>"),
        schemas=tuple(schemas.values()),
        tool=lambda calls: list(map(respond, calls)),
    )
    return Task(**defaults | fields)


def _read(call: str, schemas: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A call's function and arguments. An error's words tell the model what to do instead."""
    try:
        request, end = json.JSONDecoder().raw_decode(call)
    except ValueError as error:
        raise ValueError(f"the call is not valid JSON ({error}). Write {_FORM}") from None
    if isinstance(request, list) or call[end:].lstrip().startswith("{"):
        raise ValueError("nothing was run, because a turn may hold only one call")
    arguments = request.get("arguments", {}) if isinstance(request, dict) else None
    if not isinstance(arguments, dict) or call[end:].strip():
        raise ValueError(f"a call must have the form {_FORM}")
    name = str(request.get("name"))
    if name not in schemas:
        raise ValueError(f"there is no function {name!r}. Choose from {', '.join(schemas)}")

    for key, parameter in schemas[name]["function"]["parameters"]["properties"].items():
        value, kind = arguments.get(key), str(parameter.get("type"))
        if value is not None and not isinstance(value, _TYPES.get(kind, object)):
            raise TypeError(f"the argument {key!r} must be of type {kind}, and {value!r} is not")
        if value is not None and value not in parameter.get("enum", [value]):
            raise ValueError(f"the argument {key!r} must be one of {parameter['enum']}")
    return name, arguments


async def _await_output(output: Awaitable[Any]) -> str | Result:
    try:
        return _as_text(await output)
    except Exception as error:
        return _failure(error)


def _as_text(output: Any) -> Any:
    is_json = isinstance(output, dict | list)
    return json.dumps(output, ensure_ascii=False, default=str) if is_json else output


def _failure(error: Exception) -> Result:
    return Result("error", f"{type(error).__name__}: {error}")
