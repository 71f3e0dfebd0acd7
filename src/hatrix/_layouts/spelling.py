"""Labels that are probably one label, written in two ways."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

_GENOTYPE = re.compile(r"((\w+)[/|]?\2[ /;_-]?)+")


def require_distinct(what: str, labels: Sequence[Any], remedy: str) -> None:
    """Refuse labels that differ only in space, Unicode form, case or a final full stop."""
    looks = [_look(str(label)) for label in labels]
    folded = [look.casefold() for look in looks]
    count = len(set(folded))
    if count == len(labels):
        return
    alleles = count == 1 and len(folded[0]) <= 2  # A and a, or AB, Ab, aB and ab
    seen: dict[str, Any] = {}
    for label, look, fold in zip(labels, looks, folded, strict=True):
        twin = seen.setdefault(look if alleles or _is_genotype(fold) else fold, label)
        if twin is not label:
            raise ValueError(
                f"{what} has the labels {twin!a} and {label!a}, which look like one label written "
                f"in two ways. Clean it. {remedy}"
            )


def _is_genotype(folded: str) -> bool:
    """Pairs of alleles: aa, aabb, or with a slash between them wt/wt."""
    plain = re.fullmatch(r"(([a-z])\2[ /;_-]?)+", folded)
    return bool(plain or ("/" in folded and len(folded) < 30 and _GENOTYPE.fullmatch(folded)))


def _look(label: str) -> str:
    if not (label.isascii() and label.isprintable()):
        normal = unicodedata.normalize("NFKC", label)
        label = "".join(
            c for c in normal if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf")
        )
    label = " ".join(label.split())
    return label.removesuffix(".") if label[-2:-1].isalpha() else label
