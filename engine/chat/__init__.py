"""From a conversation to a prompt, and from the model's output to text, reasoning and tool calls."""

from .answer.parser import OutputParser, Parsed
from .prompt.formatter import ChatFormatter, ChatPrompt
from .prompt.images import See

__all__ = ["ChatFormatter", "ChatPrompt", "OutputParser", "Parsed", "See"]
