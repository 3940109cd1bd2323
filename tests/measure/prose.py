"""Text for prompts that share no prefix."""

from random import Random

WORDS = "the of and a to in is you that it he was for on are as with his they at be this from have".split()  # noqa: SIM905


def prose(size, seed):
    return " ".join(Random(seed).choices(WORDS, k=size // 3))[:size]
