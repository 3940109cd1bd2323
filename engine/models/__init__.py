"""Finding, downloading and converting model files."""

# GGUF metadata of a converted reranker: the number to add to the ids of a document's tokens (see bert.py).
DOCUMENT_OFFSET_KEY = "callboard.document_token_offset"
