"""The prompt cache on disk. `tier` decides what to store and read, and `store` has the threads that do it."""
