"""From logits to deltas."""
