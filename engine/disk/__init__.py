"""The prompt cache's files, and the threads that read and write them."""
