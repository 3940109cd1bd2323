"""From a chat request to a prompt that fits the model."""

from functools import partial

from msgspec.structs import replace

from callboard.protocols.errors import InvalidRequestError, ModelError
from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Chat, JsonObject

from ..cache.prefix_tree import common_length
from ..chat import ChatFormatter, ChatPrompt, See
from ..vocabulary import Vocabulary
from .checks import PromptChecks
from .windows import Holds, Windows

# The tokens from the end of one message to the text of the next.
_LONGEST_HEADER = 16


def _always(prompt: list[int]) -> bool:
    return True


class Conversations:
    def __init__(
        self,
        info: ModelInfo,
        vocabulary: Vocabulary,
        checks: PromptChecks,
        max_tokens: int | None = None,
        template_kwargs: JsonObject | None = None,
    ) -> None:
        self._template_kwargs = template_kwargs or {}
        self._max_tokens = max_tokens
        self._length = info.max_length
        self._vocabulary = vocabulary
        self._checks = checks
        self._formatter: ChatFormatter | ModelError
        try:
            self._formatter = ChatFormatter(vocabulary, info.chat_template)
        except ModelError as error:
            # A model whose own template is broken can still complete text.
            self._formatter = error

    def prompt(
        self, request: Chat, see: See | None = None, holds: Holds = _always, written: int = 0
    ) -> ChatPrompt:
        """The prompt to answer, or to go on from once some tokens of the answer are `written`.

        `see` is asked once for an image, also for some that are then dropped.
        """
        windows = self._windows(request, see, holds, must_fit=True)
        kept = windows.kept(cut := windows.cut(written))
        self._checks.refuse_by_characters(_characters(kept), len(kept))
        return windows.prompt(cut)

    def render(self, request: Chat, see: See | None = None, holds: Holds = _always) -> ChatPrompt:
        """The prompt to count or to show, however long."""
        windows = self._windows(request, see, holds, must_fit=False)
        return windows.prompt(windows.cut())

    def opening(self, request: Chat, see: See | None, holds: Holds, after_cut: bool = False) -> list[int]:
        """The tokens that the conversation's next prompt will begin with, whatever is said next.

        Templates may write a message differently once another follows, so this is what two such prompts share.
        """
        see = _remembering(see, request.messages) if see else None
        one, other = (
            self._windows(
                replace(request, messages=request.messages + more, continue_final_message=None),
                see,
                holds,
                True,
            )
            for more in _continuations(request.messages)
        )
        if (cut := one.next_cut() if after_cut else one.cut()) is None:
            return []
        kept = one.kept(cut)
        self._checks.refuse_by_characters(_characters(kept), len(kept))
        tokens = one.prompt(cut).tokens
        length = common_length(tokens, other.prompt(cut).tokens)
        # Anyone may speak after a pin, so the header goes. A last token might merge with what really follows.
        header = range(max(0, length - _LONGEST_HEADER), length) if request.pin else ()
        ends = [at for at in header if tokens[at] in self._vocabulary.end_of_generation]
        return tokens[: ends[-1] if ends else max(0, length - 1)]

    def _windows(self, request: Chat, see: See | None, holds: Holds, must_fit: bool) -> Windows:
        formatter = self._formatter
        if isinstance(formatter, ModelError):
            raise InvalidRequestError(f"{formatter}. Give the engine a chat template.", "unsupported")
        variables = self._template_kwargs | request.chat_template_kwargs
        see_once = _remembering(see, request.messages) if see else None
        tokenize = partial(self._vocabulary.tokenize, parse_special=True)
        check = partial(self._checks.refuse_by_start, tokenize=tokenize) if must_fit else None

        def write(messages: list[JsonObject]) -> ChatPrompt:
            return formatter.format(
                replace(request, messages=messages, chat_template_kwargs=variables), see_once, check
            )

        return Windows(request, write, holds, self._vocabulary, self._length, self._max_tokens)


def _continuations(messages: list[JsonObject]) -> list[list[JsonObject]]:
    """Two ways in which the conversation could go on, which differ from their first character."""
    last = messages[-1] if messages else {}
    if last.get("role") in ("user", "tool"):
        return [[], [{"role": "assistant", "content": "Z"}, {"role": "user", "content": "Z"}]]
    calls = last.get("tool_calls")
    ids = [call.get("id") for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    speakers = [{"role": "tool", "tool_call_id": id} for id in ids] or [{"role": "user"}]
    return [[speaker | {"content": text} for speaker in speakers] for text in "aZ"]


def _remembering(see: See, messages: list[JsonObject]) -> See:
    """Reads each image once, and gives an error the path of the image's message."""
    seen: dict[int, list[int]] = {}

    def see_once(part: JsonObject) -> list[int]:
        if id(part) not in seen:
            try:
                seen[id(part)] = see(part)
            except InvalidRequestError as error:
                index = next(
                    at for at, message in enumerate(messages) if id(part) in map(id, _parts(message))
                )
                path = f"messages[{index}].content"
                raise InvalidRequestError(f"is refused: {error}", error.code, path=path) from None
        return seen[id(part)]

    return see_once


def _parts(message: JsonObject) -> list[object]:
    return content if isinstance(content := message.get("content"), list) else [content]


def _characters(messages: list[JsonObject]) -> int:
    parts = [part for message in messages for part in _parts(message)]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return sum(len(text) for text in texts if isinstance(text, str))
