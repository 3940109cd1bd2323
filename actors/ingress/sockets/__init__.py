"""The Unix socket and TCP doors."""
