"""From a conversation to a prompt, and from the model's output to text, reasoning and tool calls."""

from .formatter import ChatFormatter, ChatPrompt
from .parser import OutputParser, Parsed
from .pictures import See

__all__ = ["ChatFormatter", "ChatPrompt", "OutputParser", "Parsed", "See"]
