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

    def cut_to_fit(
        self, vocabulary: Vocabulary, query: list[int], document: list[int], limit: int
    ) -> list[int]:
        """The longer of the two loses its end first, as in transformers."""
        room = max(0, limit - len(self.prompt(vocabulary, [], [])))
        while True:
            query = query[: max(room // 2, room - len(document))]
            document = document[: room - len(query)]
            prompt = self.prompt(vocabulary, query, document)
            if len(prompt) <= limit or not room:
                return prompt
            # Joined to a template's text, the two can take more tokens than they do apart.
            room = max(0, len(query) + len(document) - (len(prompt) - limit))

    def prompt(self, vocabulary: Vocabulary, query: list[int], document: list[int]) -> list[int]:
        if self.template is not None:
            fields = {"{query}": vocabulary.detokenize(query), "{document}": vocabulary.detokenize(document)}
            return _filled(vocabulary, self.template, fields)
        end = _added(vocabulary, "eos")
        # BERT has only a separator, which also closes the pair.
        between = end + _added(vocabulary, "sep")
        second = [token + self.document_offset for token in document + (end or between)]
        return [*_added(vocabulary, "bos"), *query, *between, *second]


def _filled(vocabulary: Vocabulary, template: str, fields: dict[str, str]) -> list[int]:
    """The model saw each stretch between two control tokens as one text. Only the template supplies those."""
    written = vocabulary.control.intersection(vocabulary.tokenize(template, parse_special=True))
    ids = {name: token for token in written if (name := vocabulary.pieces[token].decode(errors="replace"))}
    names = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
    tokens: list[int] = []
    for part in re.split(f"({names})", template) if ids else [template]:
        if part in ids:
            tokens.append(ids[part])
        elif text := re.sub(r"\{query\}|\{document\}", lambda field: fields[field[0]], part):
            tokens += vocabulary.tokenize(text)
    return tokens


def _added(vocabulary: Vocabulary, role: Role) -> list[int]:
    return [vocabulary.roles[role]] if role in vocabulary.adds and role in vocabulary.roles else []
