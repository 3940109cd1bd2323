"""The prompt that an embedding model wants before a query, or before a document."""

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.events import ModelInfo

# The names that sentence-transformers' files, Cohere and NVIDIA have for the two.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


def prompt_for(input_type: str | None, info: ModelInfo) -> str:
    """A model that has no prompt for a query or a document takes the text as it is."""
    if not input_type:
        return ""
    if (prompts := info.embedding_prompts) is None:
        raise InvalidRequestError(
            "needs the model's prompts, which an earlier version did not convert. Set `embedding_prompts`, or remove "
            "the conversion with `callboard rm` and start again",
            "unsupported",
            path="input_type",
        )
    # Under other names, such as "web_search_query", only the caller knows which prompt is meant.
    knows_roles = not prompts or any(name in prompts for each in _SYNONYMS for name in each)
    roles = _SYNONYMS if knows_roles else ()
    names = next((each for each in roles if input_type in each), ())
    if not names and input_type not in prompts:
        known = ", ".join(map(repr, dict.fromkeys([*(each[0] for each in roles), *prompts])))
        raise InvalidRequestError(f"must be one of {known}, not {input_type!r:.40}", path="input_type")
    return next((prompts[name] for name in (input_type, *names) if prompts.get(name)), "")
