"""The errors that are the user's to mend. Anything else that escapes is a bug in pyrometer."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The data, the model or an option is wrong. The message names the culprit, the cause and the fix."""


class Unsupported(InputError):
    """A method cannot serve this problem. The message says why, and names methods that can."""


def unknown(kind: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one and the full list."""
    names = [str(each) for each in known]
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Known: {listed or 'none'}.")
