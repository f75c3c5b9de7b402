"""Rough likelihoods for many numbers of factors at once, to find those worth a full fit."""

import numpy as np

from latentry.core import NOISE_FLOOR, Array, Scatter
from latentry.data.rows import OneBlock
from latentry.inference.closed_form import starts

STEPS = 8


def screen(scatter: Scatter, sizes: Array, shared_noise: bool) -> tuple[Array, Array]:
    """For each size, a log-likelihood that is reached and one that 30 steps like the last would.

    Parameter-expanded EM runs on all sizes as one batch, in which unused factors stay zero.
    """
    n, d, k = scatter.n_rows, len(scatter.matrix), int(max(sizes))
    matrix, identity = scatter.matrix / n, np.eye(k)
    variances = matrix.diagonal()
    groups = np.zeros(d, np.intp) if shared_noise else None
    start = starts.spectral(OneBlock(scatter, n), k, groups, np.random.default_rng(0))
    loadings = start.loadings.T * (np.arange(k) < sizes[:, None])[:, :, None]  # (sizes, K, D)
    reached = []
    for steps_left in range(STEPS, -1, -1):
        noise = variances - np.einsum("bkd,bkd->bd", loadings, loadings)
        if shared_noise:
            noise[:] = noise.mean(axis=1, keepdims=True)
        noise = np.maximum(noise, NOISE_FLOOR)
        weighted = loadings / noise[:, None]
        precision = identity + weighted @ loadings.mT
        pulled = (weighted.reshape(-1, d) @ matrix).reshape(weighted.shape)
        second = pulled @ weighted.mT
        if steps_left < 2:
            explained = np.einsum("bkk->b", np.linalg.solve(precision, second))
            log_det = np.log(2 * np.pi * noise).sum(axis=1) + np.linalg.slogdet(precision)[1]
            reached.append(-n / 2 * (log_det + (variances / noise).sum(axis=1) - explained))
        if steps_left:
            loadings = np.linalg.inv(np.linalg.cholesky(precision + second)) @ pulled
    return reached[1], reached[1] + 30 * np.abs(reached[1] - reached[0])
