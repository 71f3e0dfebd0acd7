"""What a mixed model adds: its variance components, and its predicted random effects."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from hatrix._errors import AR1, CustomErrors, Kinship, RandomEffects
from hatrix._execution import require_memory
from hatrix._fitting.mixed import MixedFit
from hatrix._frames.errors import Errors, Part, effect_columns
from hatrix._frames.fitted import Fitted, tidy
from hatrix._frames.groups import read_grouping
from hatrix._frames.pieces import UNUSED, pieces_of
from hatrix._frames.table import Frame, Repeated, Table


class Component(NamedTuple):
    group: str
    term: str
    parameter: str
    key: str
    """Its entry of `error_parameters`, and its `place` there."""
    place: tuple[int, ...] = ()


def components(errors: Errors) -> list[Component]:
    residual = Component("Residual", "", "variance", "sigma2")
    structure, group, levels, names, _ = errors.parts[0]
    if isinstance(structure, RandomEffects):
        return [*(c for t, part in enumerate(errors.parts) for c in _of_term(t, part)), residual]
    if isinstance(structure, AR1):
        return [Component("AR1", "", "rho", "rho"), residual]
    if isinstance(structure, Kinship):
        return [*(Component(group, "", key, key) for key in ("gamma", "heritability")), residual]
    if isinstance(structure, CustomErrors):
        places = np.ndindex(np.shape(structure.start))  # type: ignore[arg-type]
        return [
            *(Component("Custom", "".join(map(str, i)), "theta", "theta", i) for i in places),
            residual,
        ]
    if structure.groups is None:
        slopes = (Component("Residual", a, "gamma", "gamma", (j,)) for j, a in enumerate(names))
        return [*slopes, residual]
    return [Component(group, str(a), "variance", "variances", (j,)) for j, a in enumerate(levels)]


def _of_term(t: int, part: Part) -> list[Component]:
    named = list(enumerate(part.names))
    found = [Component(part.group, a, "variance", "random_cov", (t, i, i)) for i, a in named]
    return found + [
        Component(part.group, f"{a}, {b}", kind, "random_cov", (t, i, j))
        for (i, a), (j, b) in itertools.combinations(named, 2)
        for kind in ("covariance", "correlation")
    ]


def estimates(fit: MixedFit, listed: list[Component]) -> np.ndarray:
    """`(..., components)`."""
    require_memory(16 * math.prod(fit.shape) * len(listed), "These parameters", "Fit fewer models.")
    parameters = fit.error_parameters

    def value(component: Component) -> Any:
        values, place = parameters[component.key], component.place
        if component.key == "variances":  # each model lists only the levels that it has
            own = np.asarray(fit._keys[0]) == place[0]
            return np.where(own.any(-1), np.where(own, values, 0).sum(-1), np.nan)
        if component.key != "random_cov":
            index: Any = (..., *place)
            return np.asarray(values)[index]
        t, i, j = place
        cov = np.asarray(values[t])
        if component.parameter != "correlation":
            return cov[..., i, j]
        with np.errstate(all="ignore"):
            return np.clip(cov[..., i, j] / cov[..., i, i] ** 0.5 / cov[..., j, j] ** 0.5, -1, 1)

    return np.stack([np.broadcast_to(value(c), fit.shape) for c in listed], -1)


def _mixed(fitted: Fitted, what: str, effects: bool = False) -> tuple[Errors, MixedFit]:
    errors, fit = fitted.sample.errors, fitted.fit
    if errors is None or not isinstance(fit, MixedFit) or (effects and not errors.effects):
        needed = 'random effects, as in "y ~ x + (1 | g)"' + ("" if effects else ", or errors=")
        raise ValueError(f"{what} needs a model with {needed}.")
    return errors, fit


def variance_components(fitted: Fitted) -> Frame:
    errors, fit = _mixed(fitted, "variance_components")
    listed = components(errors)
    labels = {name: [getattr(c, name) for c in listed] for name in ("group", "term", "parameter")}
    return fitted.frame(labels, {"estimate": estimates(fit, listed)})


def _predicted(fitted: Fitted, fit: MixedFit, t: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For s cells in order: each one's group of `by`, its level, and its effects `([k], s, q)`."""
    sample, found = fitted.sample, []
    for groups, effects, keys in pieces_of(fit, sample.groups.size if sample.groups else 1):
        if keys:
            own = keys[t].reshape(-1, keys[t].shape[-1])
        else:  # under a kinship, each row is a level
            own = np.where((rows := sample.rows_by_model()) < 0, UNUSED, rows)
        own = np.broadcast_to(own, (len(groups), own.shape[-1]))
        group, place = np.nonzero(own != UNUSED)
        values = effects[t].reshape(*sample.y.shape[:-1], *own.shape, -1)[..., group, place, :]
        found.append((groups[group], own[group, place], values))
    group, level, values = zip(*found, strict=True)
    order = np.argsort(every := np.concatenate(group), kind="stable")
    return every[order], np.concatenate(level)[order], np.concatenate(values, -2)[..., order, :]


def random_effects(fitted: Fitted) -> Frame:
    errors, fit = _mixed(fitted, "random_effects", effects=True)
    levels: list[Any] = []
    terms: list[tuple[str, str]] = []
    pieces = []
    for t, part in enumerate(errors.effects):
        group, code, effects = _predicted(fitted, fit, t)
        cell, j = np.divmod(np.arange(math.prod(effects.shape[-2:])), len(part.names))
        pieces.append(
            (group[cell], len(levels) + code[cell], len(terms) + j, effects[..., cell, j])
        )
        levels += [":".join(map(str, a)) if isinstance(a, tuple) else a for a in part.levels]
        terms += [(part.group, name) for name in part.names]
    order = np.argsort(np.concatenate([piece[0] for piece in pieces]), kind="stable")
    group, level, term, estimate = (
        np.concatenate(a, -1)[..., order] for a in zip(*pieces, strict=True)
    )
    levels = levels if len(set(map(type, levels))) == 1 else list(map(str, levels))
    by = {name: Repeated(a.values, group) for name, a in fitted.group_labels().items()}
    groups, names = zip(*terms, strict=True)
    values = {"group": Repeated(groups, term), "level": Repeated(levels, level)}
    values |= {"term": Repeated(names, term)}
    parts = by, fitted.response_labels(2), values, {"estimate": estimate}
    return tidy(fitted.writer, estimate.shape, *parts)


def _sum(fitted: Fitted, fit: MixedFit, by: Any, terms: list[tuple[np.ndarray, np.ndarray]]) -> Any:
    """Zb, from each term's codes `(m,)` and columns `(m, q)`. A level that a model lacks adds 0."""
    groups, total = fitted.sample.groups, 0
    if by is None:
        by = np.arange(groups.size)[:, None] if groups else 0
    for t, (codes, Z) in enumerate(terms):
        group, level, effects = _predicted(fitted, fit, t)
        known = (group.astype(np.int64) << 32) + level
        wanted = (np.asarray(by, np.int64) << 32) + codes
        place = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        own = np.where((known[place] == wanted)[..., None], effects[..., place, :], 0)
        total += np.sum(own * Z, -1)
    return total


def at_fitted_rows(fitted: Fitted) -> Any:
    """`([k], n)`: what the random effects add to each row, or 0 if there are none."""
    (errors, fit), sample = _mixed(fitted, "This"), fitted.sample
    terms = [
        (np.arange(sample.size), np.ones((sample.size, 1)))
        if isinstance(part.structure, Kinship)
        else (part.structure.groups, effect_columns(part.structure))
        for part in errors.effects
    ]
    return _sum(fitted, fit, sample.groups.codes if sample.groups else None, terms)


def at_new_rows(fitted: Fitted, table: Table, by: np.ndarray | None) -> np.ndarray:
    """The same for new rows, in the groups `by`, or else in every group."""
    (errors, fit), terms = _mixed(fitted, "random_effects=True", effects=True), []
    for part in errors.effects:
        if part.origin is None:
            raise ValueError(
                "The random effects were given as values, which new rows do not have. Name their "
                'columns, as in "y ~ x + (1 | g)". diagnostics() has them for the fitted rows.'
            )
        term, design = part.origin
        Z = design.at(table)[:, list(map(design.names.index, part.names))]
        labels = read_grouping(table, term.groups)
        new = labels.levels.tolist()
        if new and _kinds(new[0]) != _kinds(part.levels[0]):
            raise TypeError(
                f"{part.group} was fitted with labels such as {part.levels[0]!r}, but now holds "
                f"{new[0]!r}."
            )
        codes = labels.recoded(part.levels).codes
        terms.append((codes, np.where(labels.missing[:, None], np.nan, Z)))
    return _sum(fitted, fit, by, terms)


def _kinds(label: Any) -> list[bool]:
    return [isinstance(a, str) for a in (label if isinstance(label, tuple) else [label])]
