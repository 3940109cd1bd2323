from llguidance.gbnf_to_lark import gbnf_to_lark as convert

from callboard.protocols.errors import InvalidRequestError


def gbnf_to_lark(text: str) -> str:
    try:
        return convert(text)
    except Exception as error:
        raise InvalidRequestError(f"grammar is not valid GBNF: {error}") from None
