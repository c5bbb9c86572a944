"""Tokenizes a long text in overlapping windows, since a tokenizer needs 160 bytes a character."""

from collections.abc import Callable, Iterable, Iterator

# In characters.
WINDOW = 1 << 17
OVERLAP = 1 << 11


def windowed(parts: Iterable[str], tokenize: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """The ids of the joined `parts`, a piece at a time.

    A window's first and last tokens may differ from the whole text's. So the next window starts
    with this one's end, and takes over in the middle of that overlap, if both have the same tokens
    from there on. If not, the window grows.
    """
    text, given, size = "", 0, WINDOW  # `given` tokens of `text` were yielded already
    for part in parts:
        for start in range(0, len(part), WINDOW):
            if len(text) >= size:
                ids, overlap = tokenize(text), tokenize(text[-OVERLAP:])
                shared = len(overlap) // 2
                if 1 < shared < len(ids) - given and ids[-shared:] == overlap[-shared:]:
                    yield ids[given:-shared]
                    text, given, size = text[-OVERLAP:], len(overlap) - shared, WINDOW
                else:
                    size = 2 * len(text)
            text += part[start : start + WINDOW]
    yield tokenize(text)[given:]
