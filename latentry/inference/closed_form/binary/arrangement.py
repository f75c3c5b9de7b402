"""What the likelihood leaves open: which way round each feature is, their order, their groups."""

from dataclasses import replace

import numpy as np

from latentry.core import Array
from latentry.data.features import NO, YES, Binary, Groups

# Features whose squared cosine and squared correlation add to less than this stay apart.
AFFINITY = 0.01


def arranged(params: Binary, rates: Array, reorder: bool = True) -> tuple[Binary, Array]:
    """The same model in a fixed form, and which of the old features were turned over.

    A labelled feature agrees with its label. Any other is on in at most half the rows, and
    those past the last label are in order of the variance that they explain.
    """
    turned = np.where(params.heeded, params.logits[YES] < params.logits[NO], rates > 0.5)
    order = np.arange(len(rates))
    if reorder:
        named = params.heeded | params.counts[[NO, YES]].any(axis=0)
        first = np.max(np.flatnonzero(named), initial=-1) + 1
        explained = (params.loadings**2 / params.noise[:, None]).sum(axis=0) * rates * (1 - rates)
        order[first:] = first + np.argsort(-explained[first:], kind="stable")
    return rearranged(params, turned, order), turned


def rearranged(params: Binary, turned: Array, order: Array) -> Binary:
    """The same model, with ``1 - z`` for the ``turned`` features, and then in this ``order``."""
    signs, place = np.where(turned, -1, 1), np.argsort(order)
    return replace(
        params,
        loadings=(params.loadings * signs)[:, order],
        mean=params.mean + params.loadings @ turned,
        logits=((params.logits + params.coupling @ turned) * signs)[:, order],
        coupling=(params.coupling * signs * signs[:, None])[order][:, order],
        label_effects=(params.label_effects * signs)[..., order],
        groups=tuple(sorted(tuple(sorted(place[list(g)].tolist())) for g in params.groups)),
    )


def discovered_groups(params: Binary, features: Array | None, most: int) -> Groups:
    """Join the features with the likest effects, and those that go together in ``features``.

    Like effects are what make features depend on each other given a row.
    """
    affinity = _squared_cosines(params.loadings.T / np.sqrt(params.noise))
    if features is not None:
        together = _squared_cosines(features - features.mean(axis=1, keepdims=True))
        affinity = affinity / 4 + together
    first, other = np.tril_indices(len(affinity), -1)
    group_of = [(k,) for k in range(len(affinity))]
    for pair in np.argsort(-affinity[first, other], kind="stable"):
        j, k = first[pair], other[pair]
        if affinity[j, k] < AFFINITY:
            break
        joined = tuple(sorted({*group_of[j], *group_of[k]}))
        if len(joined) <= most:
            for member in joined:
                group_of[member] = joined
    return tuple(sorted(set(group_of)))


def _squared_cosines(vectors: Array) -> Array:
    products = vectors @ vectors.T
    lengths = products.diagonal() + 1e-12
    return products**2 / lengths / lengths[:, None]
