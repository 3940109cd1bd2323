"""The slot dispatcher, which owns the decode thread."""
