"""Questions for the person at the keyboard."""

import sys

from fedsmear.errors import UserError


def ask(question: str, option: str) -> str:
    """Returns the answer to `question`. Without a terminal it refuses, and names the `option` to give instead."""
    if not sys.stdin.isatty():
        raise UserError(f"{question.splitlines()[0]} Answer with {option}.")
    try:
        return input(f"{question} ").strip()
    except EOFError:
        return ""


def confirm(question: str) -> None:
    """Raises a UserError unless the answer is yes."""
    if ask(question, "--yes").lower() not in ("y", "yes"):
        raise UserError("Nothing was changed.")
