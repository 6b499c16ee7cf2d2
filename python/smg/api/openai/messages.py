"""OpenAI's messages and tools, normalized for the chat template."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from smg.api.body import object_in
from smg.api.options import MAX_MESSAGES, MAX_TOOLS
from smg.chat import Chat, Json
from smg.errors import invalid


class _ImageUrl(Struct):
    url: str


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None


class _Function(Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    function_call: Any = None


Messages = Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[Json], Meta(max_length=MAX_TOOLS)]  # templates print them, so they stay as they were sent


def conversation(messages: Messages, tools: Tools | None) -> Chat:
    images: list[str] = []
    normalized = [_normalize(message, index, images) for index, message in enumerate(messages)]
    for index, tool in enumerate(tools or ()):
        _check_tool(f"tools[{index}]", tool)
    return Chat(messages=normalized, images=images, tools=tools or None)


def _normalize(message: _Message, index: int, images: list[str]) -> Json:
    content: Any = message.content or message.refusal or ""
    if isinstance(content, list):
        content = content_of(content, f"messages[{index}].content", images)
    normalized = {"role": message.role, "content": content}
    if message.name is not None:
        normalized["name"] = message.name
    if message.tool_call_id is not None:
        normalized["tool_call_id"] = message.tool_call_id
    if reasoning := message.reasoning_content or message.reasoning:
        normalized["reasoning_content"] = reasoning
    if message.tool_calls:
        normalized["tool_calls"] = [tool_call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls]
    if message.function_call:
        raise invalid(f"messages[{index}].function_call", "is not supported. Use `tool_calls`.")
    return normalized


def content_of(content: str | list[Part] | None, field: str, images: list[str]) -> str | list[Json]:
    """The URL of each image is added to `images`."""
    if isinstance(content, str):
        return content
    return [_part(part, f"{field}[{place}]", images) for place, part in enumerate(content or ())] or ""


def _part(part: Part, field: str, images: list[str]) -> Json:
    if part.type in ("text", "input_text", "output_text", "refusal"):
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise invalid(field, "has no text.")
        return {"type": "text", "text": text}
    if part.type in ("image_url", "input_image"):
        if part.image_url is None:
            raise invalid(f"{field}.image_url", "is required.")
        images.append(part.image_url if isinstance(part.image_url, str) else part.image_url.url)
        return {"type": "image"}
    raise invalid(f"{field}.type", f"is {part.type[:50]!r}, and only text and images can be served.")


def tool_call(id: str | None, name: str, arguments: str | Json | None) -> Json:
    """Arguments become an object. Those that a model once wrote wrongly stay the text that it wrote."""
    parsed: object = arguments or {}
    if isinstance(parsed, str) and (spelled := object_in(parsed)) is not None:
        parsed = spelled
    call = {"type": "function", "function": {"name": name, "arguments": parsed}}
    return call if id is None else {"id": id} | call


def _check_tool(field: str, tool: Json) -> None:
    if tool.get("type") not in ("function", None):
        raise invalid(f"{field}.type", "must be `function`.")
    function = tool.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise invalid(f"{field}.function.name", "is required.")
    if not isinstance(function.get("parameters") or {}, dict):
        raise invalid(f"{field}.function.parameters", "must be a JSON schema.")
