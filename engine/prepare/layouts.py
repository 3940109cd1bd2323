"""How infill and rerank prompts are laid out in tokens."""

import re
from typing import NamedTuple

from callboard.protocols.requests import Infill

from ..vocabulary import Role, Vocabulary

FIM_ROLES: tuple[Role, ...] = ("fim_pre", "fim_suf", "fim_mid")


def infill_prompt(vocabulary: Vocabulary, request: Infill, room: int) -> list[int]:
    """Other files, then prefix, suffix and the mark for the middle. The other files are cut to fit `room`."""
    roles = vocabulary.roles
    body = [
        *_added(vocabulary, "bos"),
        roles["fim_pre"],
        *vocabulary.tokenize(request.prefix),
        roles["fim_suf"],
        *vocabulary.tokenize(request.suffix),
        roles["fim_mid"],
    ]
    context = _other_files(vocabulary, request.extra) if request.extra else []
    return context[max(0, len(context) + len(body) - room) :] + body


def _other_files(vocabulary: Vocabulary, files: list[dict[str, str]]) -> list[int]:
    # The names are those that llama-server uses, so that editors get the completions they are used to.
    roles, tokenize = vocabulary.roles, vocabulary.tokenize
    tokens = [roles["fim_rep"], *tokenize("myproject\n")] if "fim_rep" in roles else []
    for file in files:
        if "fim_sep" in roles:
            tokens += [roles["fim_sep"], *tokenize(file.get("filename", "tmp") + "\n")]
        else:
            tokens += tokenize("\n\n--- snippet ---\n\n")
        tokens += tokenize(file.get("text", ""))
    return [*tokens, roles["fim_sep"], *tokenize("filename\n")] if "fim_sep" in roles else tokens


class RerankLayout(NamedTuple):
    template: str | None = None
    document_offset: int = 0
    """llama.cpp has no second token type, so our conversion folds it into a second copy of the vocabulary."""

    def prompt(self, vocabulary: Vocabulary, query: list[int], document: list[int]) -> list[int]:
        if self.template is not None:
            fields = {"{query}": query, "{document}": document}
            return [
                token
                for part in re.split(r"(\{query\}|\{document\})", self.template)
                for token in (
                    fields[part] if part in fields else vocabulary.tokenize(part, parse_special=True)
                )
            ]
        end = _added(vocabulary, "eos")
        # BERT has only a separator, which also closes the pair.
        between = end + _added(vocabulary, "sep")
        second = [token + self.document_offset for token in document + (end or between)]
        return [*_added(vocabulary, "bos"), *query, *between, *second]


def _added(vocabulary: Vocabulary, role: Role) -> list[int]:
    return [vocabulary.roles[role]] if role in vocabulary.adds and role in vocabulary.roles else []
