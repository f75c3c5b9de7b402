"""Whitening along the principal axes, whatever the columns' units."""

from dataclasses import dataclass

import numpy as np

from latentry.core import Array


@dataclass(frozen=True)
class Whitening:
    """Centred rows ``x`` have the white coordinates ``forward @ x``, and ``backward`` undoes it."""

    forward: Array  # (K, D)
    backward: Array  # (D, K)

    @classmethod
    def of_covariance(cls, covariance: Array, most: int, rounding: float = 0.0) -> Whitening:
        """At most ``most`` axes. ``rounding`` is the data's own error, in standard deviations."""
        sd = np.sqrt(covariance.diagonal())
        unit = np.where(sd > 0, sd, 1.0)
        values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
        kept = values > max(1e-14 * values[-1], rounding**2)
        return cls._along_axes(np.sqrt(values[kept]), vectors[:, kept], sd, most)

    @classmethod
    def of_rows(cls, centred: Array, most: int, rounding: float = 0.0) -> Whitening:
        """The same by an SVD, which suits wide data and keeps more digits."""
        sd = np.sqrt(np.vecdot(centred.T, centred.T) / len(centred))
        standard = centred / (np.where(sd > 0, sd, 1.0) * np.sqrt(len(centred)))
        if len(standard) > standard.shape[1]:
            standard = np.linalg.qr(standard, "r")
        vectors, spreads, _ = np.linalg.svd(standard.T, full_matrices=False)
        kept = spreads > max(1e-12 * spreads[0], rounding)
        return cls._along_axes(spreads[kept], vectors[:, kept], sd, most)

    @classmethod
    def _along_axes(cls, spreads: Array, vectors: Array, sd: Array, most: int) -> Whitening:
        """From the correlation's axes, which show the rank, to those of the covariance."""
        backward = sd[:, None] * vectors * spreads
        axes, lengths, turn = np.linalg.svd(backward, full_matrices=False)
        signs = np.where(axes[0, :most] < 0, -1.0, 1.0)  # as scikit-learn, so w_init means the same
        turn = turn[:most] * signs[:, None]
        if most < len(spreads):
            return cls((axes[:, :most] * signs / lengths[:most]).T, backward @ turn.T)
        inverse = (vectors / spreads).T / np.where(sd > 0, sd, np.inf)
        return cls(turn @ inverse, backward @ turn.T)
