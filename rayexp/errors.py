"""The errors that rayexp raises for anything that its user can put right."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """Its message names the file, key or value at fault, and the fix."""


class ConflictError(InputError):
    """Settings that can't go together."""


class SearchError(RuntimeError):
    """A search ran, and can give no winner. What it finished is kept."""


class WorkerError(RuntimeError):
    """Workers were lost, and couldn't be replaced. What was saved is kept."""


class WriteError(OSError):
    """A run folder couldn't be written, as when its disk is full. It is as it was."""


def suggest(word: str, choices: Collection[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    choices = dict.fromkeys(choices)
    by_ending = [choice for choice in choices if choice.endswith("." + word.rpartition(".")[2])]
    nearest = get_close_matches(word, choices, 1, 0.8) or by_ending
    nearest = nearest or get_close_matches(word, choices, 1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
