"""From a chat request to a prompt that fits the model."""

from callboard.protocols.errors import InvalidRequestError, ModelError
from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Chat, JsonObject

from ..chat import ChatFormatter, ChatPrompt
from ..vocabulary import Vocabulary
from .checks import PromptChecks


class Conversations:
    def __init__(self, info: ModelInfo, vocabulary: Vocabulary, checks: PromptChecks) -> None:
        self._checks = checks
        self._formatter: ChatFormatter | ModelError
        try:
            self._formatter = ChatFormatter(vocabulary, info.chat_template)
        except ModelError as error:
            # A model whose own template is broken can still complete text.
            self._formatter = error

    def prompt(self, request: Chat) -> ChatPrompt:
        """The prompt to answer."""
        self._checks.refuse_hopeless(_characters(request.messages), len(request.messages))
        return self.render(request)

    def render(self, request: Chat) -> ChatPrompt:
        """The prompt to count or to show, however long."""
        if isinstance(self._formatter, ModelError):
            raise InvalidRequestError(f"{self._formatter}. Give the engine a chat template.", "unsupported")
        return self._formatter.format(request)


def _characters(messages: list[JsonObject]) -> int:
    contents = [message.get("content") for message in messages]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    texts = contents + [part.get("text") for part in parts if isinstance(part, dict)]
    return sum(len(text) for text in texts if isinstance(text, str))
