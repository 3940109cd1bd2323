"""Scheduling, inference and text handling. Internal."""
