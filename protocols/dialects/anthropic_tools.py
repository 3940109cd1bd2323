"""Anthropic's tools, put in the native shape.

Claude Code loads most tools in the middle of a conversation. Each is described where it is loaded, because a change
to the list at the top of the prompt would lose the whole cache.
"""

import json

from ..requests import JsonObject
from .conversation import function_tool, refuse_indirect
from .fields import Body

MENTIONS = ("tool_reference", "tool_addition", "tool_removal")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Anthropic's own servers run these, so a client loses nothing but an offer when they are skipped.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")


class Toolset:
    def __init__(self, body: Body) -> None:
        self.functions: list[JsonObject] = []
        self.client_paths: dict[str, str] = {}
        self._deferred: dict[str, JsonObject] = {}
        tools = [(tool.get("type", str) or "custom", tool) for tool in body.children("tools")]
        # Without the hosted search, nothing would ever load them.
        can_load = not any(kind.startswith("tool_search") for kind, _ in tools)
        for kind, tool in tools:
            if kind == "custom":
                self._add(tool, deferred=can_load and tool.flag("defer_loading"))
            elif not kind.startswith(_HOSTED):
                raise tool.wrong_type("only tools with their own `input_schema` are supported")
        self._names = {tool["function"]["name"] for tool in self.functions}

    def mention(self, block: Body) -> str:
        """The words for a block that loads or removes a tool. Only the first to load one describes it."""
        holder = block.child("tool") if block.raw("tool") else block
        inline = holder.child("definition")
        name = str(inline.raw("name") or holder.raw("tool_name") or holder.raw("name"))
        if block.raw("type") == "tool_removal":
            return f"The function {name} can no longer be called."
        if inline.raw("input_schema") and name not in self._names:
            self._names.add(name)
            self._add(inline, deferred=True)
        function = self._deferred.pop(name, None)
        return f"You can call this function: {json.dumps(function, ensure_ascii=False) if function else name}"

    def _add(self, tool: Body, *, deferred: bool) -> None:
        name, description = tool.need("name", str), tool.get("description", str)
        refuse_indirect(tool)
        if examples := tool.get("input_examples", list):
            shown = "\n".join(json.dumps(example, ensure_ascii=False) for example in examples)
            description = f"{description or ''}\n\nExamples of input:\n{shown}".lstrip()
        schema = tool.get("input_schema", dict)
        native = function_tool(name, description, schema, tool.flag("strict"))
        if deferred:
            native["defer_loading"] = True
            self._deferred[name] = {"name": name, "description": description, "parameters": schema}
        path = f"tools[{len(self.functions)}].function"
        self.client_paths |= {path: tool.place, f"{path}.parameters": tool.name("input_schema")}
        self.functions.append(native)


def tool_choice(choice: Body) -> str | JsonObject:
    kind = choice.need("type", str)
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.need("name", str)}}
    if kind not in _CHOICES:
        raise choice.wrong_type("it must be auto, any, tool or none")
    return _CHOICES[kind]
