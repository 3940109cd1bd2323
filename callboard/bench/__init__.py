"""The benchmark. Internal."""
