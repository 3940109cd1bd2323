"""Writes a prompt: from a conversation, through its template, to tokens."""
