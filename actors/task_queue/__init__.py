"""The task queue, which orders waiting tasks."""
