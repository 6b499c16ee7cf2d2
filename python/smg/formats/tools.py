"""What the parser and the constraints need to know about a request's tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from smg.errors import invalid

Schema = dict[str, Any]

# References may form a circle or fan out, so a parameter's type is looked for in this many schemas at most.
_MAX_SCHEMAS = 64
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


@dataclass(frozen=True, slots=True)
class NamedTool:
    """The `tool_choice` that forces one call to this tool."""

    name: str


def schemas_by_name(tools: list[dict[str, Any]]) -> dict[str, Schema]:
    schemas = {}
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
            raise invalid(f"tools[{index}].function.name", "must be a string that is not empty")
        schema = function.get("parameters")
        if schema is not None and not isinstance(schema, dict):
            raise invalid(f"tools[{index}].function.parameters", "must be a JSON schema object")
        schemas[name] = schema or {"type": "object", "properties": {}, "additionalProperties": False}
    return schemas


def properties(root: Schema) -> dict[str, Any]:
    """The schema of each parameter, whichever of the tool's alternatives it belongs to."""
    found: dict[str, Any] = {}
    for schema in _parts(root, root):
        if isinstance(own := schema.get("properties"), dict):
            found = own | found
    return found


def required(root: Schema) -> set[str]:
    """The parameters that every call must have."""
    lists = (schema.get("required") for schema in _parts(root, root, ["allOf"]))
    return {key for keys in lists if isinstance(keys, list) for key in keys if isinstance(key, str)}


def types_of(parameter: Any, root: Schema) -> list[str]:
    """The JSON types that a parameter may have. None are listed if its schema does not say."""
    if isinstance(parameter, dict) and isinstance(only := parameter.get("type"), str):
        return [only]
    types: list[str] = []
    for schema in _parts(parameter, root):
        if named := schema.get("type"):
            types += map(str, named) if isinstance(named, list) else [str(named)]
        else:
            types += (_JSON_TYPES.get(type(value), "null") for value in _own_values(schema))
    return list(dict.fromkeys(types))


def values_of(parameter: Any, root: Schema) -> list[Any]:
    """The only values that a parameter may have. None are listed if its schema leaves them open."""
    visits = iter(range(_MAX_SCHEMAS))

    def of(schema: Any) -> list[Any]:
        if next(visits, None) is None or not isinstance(schema, dict):
            return []
        if own := [None] if schema.get("type") == "null" else _own_values(schema):
            return own
        for part in _children(schema, root, ["allOf"]):
            if values := of(part):
                return values
        options = schema.get("anyOf") or schema.get("oneOf")
        lists = [of(option) for option in options[: _MAX_SCHEMAS + 1]] if isinstance(options, list) else []
        return [value for values in lists for value in values] if all(lists) else []

    return of(parameter)


def _own_values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _parts(schema: Any, root: Schema, keywords: Sequence[str] = ("anyOf", "oneOf", "allOf")) -> list[Schema]:
    """The schema, and those that it refers to or combines by these keywords."""
    found = [schema] if isinstance(schema, dict) else []
    for schema in found:  # which grows meanwhile
        found += _children(schema, root, keywords)[: _MAX_SCHEMAS - len(found)]
    return found


def _children(schema: Schema, root: Schema, keywords: Sequence[str]) -> list[Schema]:
    children = [_resolve(schema["$ref"], root)] if "$ref" in schema else []
    for keyword in keywords:
        if isinstance(listed := schema.get(keyword), list):
            children += listed[:_MAX_SCHEMAS]
    return [child for child in children if isinstance(child, dict)]


def _resolve(reference: Any, root: Schema) -> Any:
    target: Any = root
    for step in str(reference).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
