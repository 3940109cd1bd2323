"""The tools of OpenAI's responses. A model is shown only plain functions, so its calls have to be mapped back."""

from typing import NamedTuple

from ..errors import InvalidRequestError
from ..requests import JsonObject
from .conversation import function_tool, refuse_indirect
from .fields import Body

_MAX_LOOKUPS = 2_000_000
_OWN = ("function", "custom")
# No agent sends these unasked, and an answer without them would miss the caller's files or actions.
_ASKED_FOR = (
    "file_search",
    "mcp",
    "code_interpreter",
    "computer",
    "computer_use_preview",
    "shell",
    "apply_patch",
)


def _text_input(**keywords: str) -> JsonObject:
    return {"type": "object", "properties": {"input": {"type": "string", **keywords}}, "required": ["input"]}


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


class _Declared(NamedTuple):
    function: JsonObject
    place: str


class Toolset:
    """Other tools that OpenAI defines, such as `web_search`, are skipped, because agents send them unasked."""

    def __init__(self, body: Body) -> None:
        self._declared: list[_Declared] = []
        self._callees: dict[str, Callee] = {}
        self._removed: set[str] = set()
        self._lookups = 0
        self.add(body)

    @property
    def functions(self) -> list[JsonObject]:
        return [each.function for each in self._active()]

    @property
    def client_paths(self) -> dict[str, str]:
        return {f"tools[{index}].function": each.place for index, each in enumerate(self._active())}

    def add(self, holder: Body, *, only_new: bool = False) -> None:
        for tool in holder.children("tools"):
            self._add_tool(tool, only_new)

    def update(self, change: Body) -> None:
        """Applies the `tools` of a `configuration_update` item."""
        # Each entry may look at every tool, and the body's size bounds only their sum.
        entries = sum(len(change.get(key, list) or ()) for key in ("replace", "add", "remove"))
        self._lookups += (entries + 1) * (len(self._declared) + entries)
        if self._lookups > _MAX_LOOKUPS:
            raise InvalidRequestError(
                "changes its tools too often: send them as `tools`", "too_large", path="input"
            )
        if change.raw("replace") is not None:
            self._removed.update(self._callees)
        for reference in change.children("remove"):
            self._removed.update(self._names_for(reference))
        for entry in change.children("replace") + change.children("add"):
            if entry.raw("definition") is None:
                self._removed.difference_update(self._names_for(entry.child("reference")))
            else:
                self._add_tool(entry.child("definition"), only_new=False)
        # A later definition takes the place of an earlier one.
        self._declared = list({each.function["function"]["name"]: each for each in self._declared}.values())

    def _active(self) -> list[_Declared]:
        return [each for each in self._declared if each.function["function"]["name"] not in self._removed]

    def _add_tool(self, tool: Body, only_new: bool) -> None:
        group = tool if tool.need("type", str) == "namespace" else None
        for member in group.children("tools") if group else [tool]:
            if (kind := member.need("type", str)) in _OWN:
                self._add_member(member, group, only_new)
            elif kind in _ASKED_FOR:
                raise member.wrong_type("this server has no such tool, so declare it as a function")

    def callee(self, flat_name: str) -> Callee:
        return self._callees.get(flat_name, Callee(flat_name))

    def choice(self, choice: Body) -> JsonObject:
        kind = choice.need("type", str)
        if kind == "allowed_tools":
            allowed = [{"name": name} for each in choice.children("tools") for name in self._names_for(each)]
            return {"type": kind, "mode": choice.raw("mode"), "tools": allowed}
        if kind not in _OWN:
            raise choice.wrong_type("only a function or a custom tool can be chosen")
        return {"type": "function", "function": {"name": self._names_for(choice)[0]}}

    def _add_member(self, tool: Body, group: Body | None, only_new: bool) -> None:
        namespace = group.need("name", str) if group else None
        callee = Callee(tool.need("name", str), namespace, tool.raw("type") == "custom")
        if only_new and callee.flat_name in self._callees:
            return
        refuse_indirect(tool)
        # A namespace describes itself once, with its first tool.
        is_first = group and not (self._declared and self._declared[-1].place.startswith(f"{group.place}."))
        notes = [group.get("description", str) if group and is_first else None, tool.get("description", str)]
        parameters = _text_input() if callee.custom else tool.get("parameters", dict)
        strict = tool.flag("strict")
        if grammar := tool.child("format").get("definition", str):
            notes.append(f"The input must follow this grammar:\n{grammar}")
            if callee.custom and tool.child("format").raw("syntax") == "regex":
                parameters, strict = _text_input(pattern=f"^(?:{grammar})$"), True
        description = "\n\n".join(filter(None, notes))
        self._declared.append(
            _Declared(function_tool(callee.flat_name, description, parameters, strict), tool.place)
        )
        self._callees[callee.flat_name] = callee
        self._removed.discard(callee.flat_name)

    def _names_for(self, entry: Body) -> list[str]:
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
