"""The result queue, which writes each request's events."""
