"""A model that follows a script. It replaces llama.cpp and nothing else, for `callboard.testing`."""
