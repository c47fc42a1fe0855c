"""The error for a question that makes no sense."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ModelError(ValueError):
    """Bad input. The message gives the place, the cause and what to try."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place`, a file or a key, in front of any ModelError raised inside."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = sorted(known)
    lowered = {each.lower(): each for each in names[:10_000]}
    if nearest := get_close_matches(name[:100].lower(), lowered, n=1):
        return f"Did you mean {lowered[nearest[0]]}?"
    if not names:
        return "None is declared."
    return f"Known here: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
