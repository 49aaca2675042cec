"""Patterns over dotted paths, with the same meaning and errors as in src/pattern.rs."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Callable


def matches(pattern: str, path: str) -> bool:
    def same_segment(part: str, segment: str) -> bool:
        return _wildcard(part, segment, "*", str.__eq__)

    return pattern == "**" or _wildcard(_segments(pattern), _segments(path), "**", same_segment)


def refusal(pattern: str, paths: Sequence[str]) -> str | None:
    """What to tell the user if the pattern matches none of the paths."""
    if any(matches(pattern, path) for path in paths):
        return None
    named = [path for path in paths if path]
    # People leave the prefix out, so a path that ends in the pattern is the likeliest match.
    nearest = [path for path in named if matches(f"**.{pattern}", path)]
    nearest = nearest or difflib.get_close_matches(pattern[:200], named, n=1, cutoff=0)
    remedy = f"the nearest is `{nearest[0]}`" if nearest else "there is none yet"
    return f"`{pattern}` matches no module; {remedy}"


def _segments(text: str) -> list[str]:
    return text.split(".") if text else []


def _wildcard(
    pattern: Sequence[str], text: Sequence[str], star: str, same: Callable[[str, str], bool]
) -> bool:
    """Matches without backtracking, by tracking every pattern position that the text can reach."""

    def past_stars(places: set[int]) -> set[int]:
        for place, part in enumerate(pattern):
            if part == star and place in places:
                places.add(place + 1)
        return places

    places = past_stars({0})
    for item in text:
        places = past_stars(
            {
                place + (pattern[place] != star)
                for place in places
                if place < len(pattern) and (pattern[place] == star or same(pattern[place], item))
            }
        )
    return len(pattern) in places
