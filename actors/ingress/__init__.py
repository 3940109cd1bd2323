"""The ingress, where every door meets the engine."""
