"""What is kept of computed prompts, and where."""
