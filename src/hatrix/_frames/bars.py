"""The parts of a formula that have a bar: `(1 + x | g)` as in lme4, and `| firm` as in fixest."""

import itertools
import re
from typing import NamedTuple

_QUOTED = re.compile(r"""`[^`]*`|"(\\.|[^"\\])*"|'(\\.|[^'\\])*'""")


class Bar(NamedTuple):
    effects: str
    groups: str
    correlated: bool


def split_bars(text: str) -> tuple[str, list[Bar], str | None]:
    """The fixed part, the random terms, and what is absorbed."""
    fixed, *absorbed = _split(text)
    if len(absorbed) > 1 or (absorbed and re.search(r"[~\[]", _outline(absorbed[0]))):
        raise ValueError(
            f"{text!r} may have one | outside brackets, followed by the factors to absorb, as in "
            '"y ~ x | firm + year". For a slope in each level, add x:firm before the bar.'
        )
    outline = _outline(fixed)
    bars: list[Bar] = []
    for match in reversed(list(re.finditer(r"(?:^|(?<=[~+\-*/:^]))\s*\((_*)\)", outline))):
        inside = fixed[slice(*match.span(1))]
        effects, *rest = _split(inside)
        if not rest:
            continue
        before, after = fixed[: match.start()].rstrip(), fixed[match.end() :]
        added = before[-1:] in ("", "~", "+") and after.lstrip()[:1] in ("", "+", "-")
        shaped = rest[:-1] in ([], [""]) and effects.strip() and rest[-1].strip()
        if not added or not shaped or "~" in outline[match.end() :]:
            raise ValueError(
                f"Could not read the random term ({inside}). Add it on its own on the right, as in "
                '"y ~ x + (1 + x | subject)".'
            )
        bars.insert(0, Bar(effects, rest[-1], len(rest) == 1))
        fixed = (before[:-1] if before.endswith("+") else before + " 1") + after
    if not absorbed:
        return fixed, bars, None
    # fixest writes an interaction as firm^year.
    marks = zip(absorbed[0], _outline(absorbed[0]), strict=True)
    return fixed, bars, "".join(":" if mark == "^" else c for c, mark in marks)


def _outline(text: str) -> str:
    """The text with `_` for each character within quotes or brackets."""
    depth, kept = 0, []
    for c in _QUOTED.sub(lambda match: "_" * len(match[0]), text):
        depth -= c in ")]}"
        kept.append("_" if depth > 0 else c)
        depth += c in "([{"
    return "".join(kept)


def _split(text: str) -> list[str]:
    cuts = [-1, *(i for i, c in enumerate(_outline(text)) if c == "|"), len(text)]
    return [text[start + 1 : stop] for start, stop in itertools.pairwise(cuts)]
