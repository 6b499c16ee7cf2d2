"""What the parser and the constraints need to know about a request's tools."""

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
    for schema in alternatives(root, root):
        if isinstance(own := schema.get("properties"), dict):
            found = own | found
    return found


def types_of(parameter: Any, root: Schema) -> list[str]:
    """The JSON types that a parameter may have. None are listed if its schema does not say."""
    if isinstance(parameter, dict) and isinstance(only := parameter.get("type"), str):
        return [only]
    types: list[str] = []
    for schema in alternatives(parameter, root):
        named, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
        if named:
            types += map(str, named) if isinstance(named, list) else [str(named)]
        elif isinstance(values, list):
            types += (_JSON_TYPES.get(type(value), "null") for value in values)
    return types


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schema, and those that it combines or refers to."""
    found = [schema] if isinstance(schema, dict) else []
    for schema in found:  # which grows meanwhile
        parts = [_resolve(schema["$ref"], root)] if "$ref" in schema else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(listed := schema.get(keyword), list):
                parts += listed
        found += [part for part in parts if isinstance(part, dict)][: _MAX_SCHEMAS - len(found)]
    return found


def _resolve(reference: Any, root: Schema) -> Any:
    target: Any = root
    for step in str(reference).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
