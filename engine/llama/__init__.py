"""The only folder that imports llama_cpp."""
