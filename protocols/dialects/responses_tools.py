"""The tools of OpenAI's responses. A model is shown only plain functions, so its calls have to be mapped back."""

from typing import NamedTuple

from ..requests import JsonObject
from .conversation import function_tool
from .fields import Body

_OWN = ("function", "custom")
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Callee(NamedTuple):
    """A tool as the client knows it. A `custom` one takes text and not JSON."""

    name: str
    namespace: str | None = None
    custom: bool = False

    @property
    def flat_name(self) -> str:
        # Codex puts its ordinary tools in `functions`, and ends the namespaces of MCP servers with `__`.
        if self.namespace in (None, "", "functions"):
            return self.name
        return f"{str(self.namespace).removesuffix('__')}__{self.name}"


class Toolset:
    """Tools that OpenAI's own servers define are skipped, because agents send them unasked."""

    def __init__(self, body: Body) -> None:
        self.functions: list[JsonObject] = []
        self.places: list[str] = []
        self._callees: dict[str, Callee] = {}
        self.add(body)

    def add(self, holder: Body, *, only_new: bool = False) -> None:
        for tool in holder.children("tools"):
            group = tool if tool.need("type", str) == "namespace" else None
            for member in group.children("tools") if group else [tool]:
                if member.need("type", str) in _OWN:
                    self._add_member(member, group, only_new)

    def callee(self, flat_name: str) -> Callee:
        return self._callees.get(flat_name, Callee(flat_name))

    def choice(self, choice: Body) -> JsonObject:
        kind = choice.need("type", str)
        if kind == "allowed_tools":
            allowed = [{"name": name} for each in choice.children("tools") for name in self._meant(each)]
            return {"type": kind, "mode": choice.raw("mode"), "tools": allowed}
        if kind not in _OWN:
            raise choice.wrong_type("only a function or a custom tool can be chosen")
        return {"type": "function", "function": {"name": self._meant(choice)[0]}}

    def _add_member(self, tool: Body, group: Body | None, only_new: bool) -> None:
        namespace = group.need("name", str) if group else None
        callee = Callee(tool.need("name", str), namespace, tool.raw("type") == "custom")
        if only_new and callee.flat_name in self._callees:
            return
        # A namespace describes itself once, with its first tool.
        is_first = group and not (self.places and self.places[-1].startswith(f"{group.place}."))
        notes = [group.get("description", str) if group and is_first else None, tool.get("description", str)]
        if grammar := tool.child("format").get("definition", str):
            notes.append(f"The input must follow this grammar:\n{grammar}")
        parameters = _TEXT_INPUT if callee.custom else tool.get("parameters", dict)
        description = "\n\n".join(filter(None, notes))
        self.functions.append(function_tool(callee.flat_name, description, parameters, tool.flag("strict")))
        self.places.append(tool.place)
        self._callees[callee.flat_name] = callee

    def _meant(self, entry: Body) -> list[str]:
        kind = entry.need("type", str)
        if kind == "namespace":
            namespace = entry.need("name", str)
            return [flat for flat, callee in self._callees.items() if callee.namespace == namespace]
        if kind not in _OWN:
            return []
        name = Callee(entry.need("name", str), entry.get("namespace", str)).flat_name
        if name in self._callees:
            return [name]
        return [flat for flat, callee in self._callees.items() if callee.name == name] or [name]
