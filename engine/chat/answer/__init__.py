"""Reads an answer: from a model's output to text, reasoning and tool calls."""
