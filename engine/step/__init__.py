"""What the decode thread does in a step."""
