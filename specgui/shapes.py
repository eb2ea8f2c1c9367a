"""The settings that hold JSON: the ways in which people write each, the one in which it is kept, and its limits."""

import json
import re
from collections.abc import Callable
from typing import Any

from specgui.errors import InputError

Json = dict[str, Any]

LARGEST_JSON, DEEPEST_JSON, MOST_TOOLS = 500_000, 64, 512  # the first in characters
JSON_SETTINGS = ("response_format", "tools", "chat_template_kwargs")
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
TOOL_MODES = ("auto", "none", "required")
# A template is given these by specgui.
TEMPLATES_OWN = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


def read_json(value: Any, name: str) -> Any:
    """A copy, of the value or of the JSON that a text spells."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except RecursionError:
        raise InputError(f"{name} is nested more than {DEEPEST_JSON} deep. Flatten it.") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {str(error)[:200]}.") from error
    if len(text) > LARGEST_JSON:
        raise InputError(f"{name} is longer than the limit of {LARGEST_JSON:,} characters. Shorten it.")
    level = [copy := json.loads(text)]
    for _ in range(DEEPEST_JSON + 1):
        holders = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for holder in holders for inner in holder]):
            return copy
    raise InputError(f"{name} is nested more than {DEEPEST_JSON} deep. Flatten it.")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Keys too."""
    if isinstance(value, dict):
        return {change(key): map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def read_response_format(value: Any) -> Any:
    """OpenAI's shape, a bare schema, or the name of a kind. It is kept as it was written, and plain text as nothing."""
    value = {"type": value} if value in ("text", "json_object") else read_json(value or {}, "response_format")
    if not isinstance(value, dict):
        raise InputError("response_format must be a JSON Schema, or json_object.")
    return value if schema_in(value) is not None else {}


def schema_in(response_format: Json) -> Json | None:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_schema"}:
            raise InputError("response_format needs its schema, as json_schema.schema. Or use the type json_object.")
        case {"type": "json_object"}:
            return {"type": "object"}
    return None if not response_format or response_format.get("type") == "text" else response_format


def read_tools(value: Any) -> list[Json]:
    """As OpenAI's chat completions have them. The function may also stand alone."""
    tools: dict[str, Json] = {}
    for entry in _as_list(read_json(value or [], "tools")):
        for tool in _as_list(read_json(entry, "tools") if isinstance(entry, str) else entry):  # a flag gives text
            function = _read_function(tool)
            if function["name"] in tools:
                raise InputError(f"Two tools are named {function['name']}. Rename one.")
            tools[function["name"]] = {"type": "function", "function": function}
    if len(tools) > MOST_TOOLS:
        raise InputError(f"There are {len(tools)} tools, and the limit is {MOST_TOOLS}. Send fewer.")
    return list(tools.values())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_function(tool: Any) -> Json:
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise InputError(f"Only tools of the type function can be used, not {str(tool['type'])[:40]}. Leave it out.")
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and TOOL_NAME.fullmatch(name)):
        given = ascii(function.get("name"))[:60] if isinstance(function, dict) else "None"
        raise InputError(f"Each tool needs a name, of up to 128 ASCII letters, digits and _ - . : /. One has {given}.")
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if (
        not (isinstance(description, str) and isinstance(parameters, dict))
        or parameters.get("type", "object") != "object"
    ):
        raise InputError(f"The tool {name} needs text as its description, and an object's schema as its parameters.")
    strict = {"strict": True} if function.get("strict") else {}
    return {"name": name, "description": description, "parameters": parameters} | strict


def read_tool_choice(value: Any) -> Any:
    """A mode, or a tool's name."""
    match value:
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if name in TOOL_MODES:
                raise InputError(f"tool_choice cannot name a tool that is called {name}. Rename the tool.")
            return name
        case str():
            return value.strip() or "auto"
    raise InputError(f"tool_choice must be one of {', '.join(TOOL_MODES)}, or name one function.")


def read_template_variables(value: Any) -> Any:
    variables = read_json(value or {}, "chat_template_kwargs")
    if isinstance(variables, dict) and (taken := [name for name in TEMPLATES_OWN if name in variables]):
        raise InputError(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.")
    return variables
