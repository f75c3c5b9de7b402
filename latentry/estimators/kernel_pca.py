"""Kernel PCA."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from latentry.core import (
    Array,
    ConvergenceWarning,
    DataWarning,
    IdentificationWarning,
    LatentryWarning,
    warn,
)
from latentry.data.tables import as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import Transformer, check_choice, check_count, check_number
from latentry.estimators.columns import check_training_rows
from latentry.methods import kernel_pca
from latentry.methods.eigen import leading_eigenpairs
from latentry.methods.kernels import Features, Kernel, bandwidth, fourier_frequencies
from latentry.methods.preimage import N_FOLDS, fit_preimage, reconstruction_errors

# Each kernel, and the arguments that it takes.
KERNELS = {
    "rbf": ("gamma",),
    "linear": (),
    "poly": ("gamma", "degree", "coef0"),
    "sigmoid": ("gamma", "coef0"),
    "cosine": (),
    "precomputed": (),
}
AUTO_EXACT_ROWS = 20_000
MOST_EXACT_ROWS = 50_000
MOST_FEATURES = 20_000


class KernelPCA(Transformer):
    """Principal components in the feature space of a kernel.

    Parameters
    ----------
    n_components : int or None
        None keeps every component that has variance.
    kernel : {"rbf", "linear", "poly", "sigmoid", "cosine", "precomputed"} or callable
        A callable takes two rows and ``kernel_params``, and gives a number.
    gamma : float, "cv" or None
        None is about one over the total variance for ``"rbf"``, and one over the number of
        columns otherwise. ``"cv"`` takes the largest RBF ``gamma`` that reconstructs held-out
        rows within one standard error of the best.
    degree, coef0, kernel_params, remove_zero_eig, copy_X
        As in scikit-learn.
    approximation : {"auto", "exact", "nystrom", "fourier"}
        ``"auto"`` is exact up to 20,000 rows, and Nystrom with a warning beyond. ``"exact"``
        takes up to 50,000 rows and ``4 N^2`` bytes. ``"fourier"`` is for the RBF kernel.
    n_features : int
        The number of landmarks, or of random features, in an approximation.
    fit_inverse_transform : bool
        Also learn `inverse_transform`, which `score` needs.
    alpha : float or None
        The ridge penalty of the inverse; None sets it by leave-one-out error.
    eigen_solver : {"auto", "dense", "arpack", "randomized"}
        All but ``"dense"`` mean block Krylov iteration where the components are few.
    tol, max_iter
        That iteration's relative residual (0 means 1e-6), and its most passes over the matrix.
    iterated_power, n_jobs
        Taken so that scikit-learn's calls run, and unused: ``tol`` sets the passes, and the
        threads are as many as BLAS is allowed.
    random_state : int, Generator or None

    Attributes
    ----------
    eigenvalues_, eigenvectors_
        Of the centred kernel matrix of the training rows, largest first.
    gamma_, approximation_
        What was used.
    gamma_search_ : DataFrame or None
        The held-out error at each ``gamma``.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import make_circles
    >>> X, _ = make_circles(400, factor=0.3, noise=0.05, random_state=0)
    >>> lt.KernelPCA(3).fit_transform(X).shape
    (400, 3)
    """

    _component_prefix = "PC"
    _for_missing = "PPCA or VAE"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: str | Callable[..., float] = "rbf",
        gamma: float | str | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        approximation: str = "auto",
        n_features: int = 500,
        fit_inverse_transform: bool = False,
        alpha: float | None = None,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | str = "auto",
        remove_zero_eig: bool = False,
        copy_X: bool = True,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.approximation = approximation
        self.n_features = n_features
        self.fit_inverse_transform = fit_inverse_transform
        self.alpha = alpha
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.copy_X = copy_X
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to rows, or to their kernel matrix if it is precomputed. ``y`` is ignored."""
        self._check_arguments()
        table = as_table(X)
        values, rng = self._dense(table), np.random.default_rng(self.random_state)
        check_training_rows(values, table)
        method = self._method(values)
        gamma, search = self._gamma(values, rng)
        features = self._features(values, gamma, method, rng)
        found, passes = self._decompose(features, values, method, rng)
        found = self._keeping(found)
        self.preimage_ = None
        if self.fit_inverse_transform:
            alpha = np.inf if self.kernel == "linear" else self.alpha
            self.preimage_ = fit_preimage(found.scores, values, alpha, rng)
        self.gamma_, self.gamma_search_, self.approximation_ = gamma, search, method
        self.eigenvalues_, self.projection_ = found.values, found.projection
        self.eigenvectors_ = found.scores / np.sqrt(np.where(found.values > 0, found.values, 1))
        self.n_components_, self.n_iter_ = len(found.values), max(passes, 1)
        self.converged_ = passes != self.max_iter
        self._note_columns(table)
        if not self.converged_:
            warn(f"KernelPCA stopped after {passes} passes; raise max_iter", ConvergenceWarning)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Fit, and give the rows' scores."""
        return self.fit(X).eigenvectors_ * np.sqrt(self.eigenvalues_)

    def transform(self, X: Any) -> Array:
        """Scores for new rows, or for their kernel values at the training rows if precomputed."""
        values = self._dense(self._new_rows(X))
        return self.projection_(values)

    def inverse_transform(self, Z: Any) -> Array:
        """The rows that scores ``Z`` stand for, by regression on the training rows."""
        self._check_fitted()
        if self.preimage_ is None:
            raise NotFittedError("there is no inverse: fit with fit_inverse_transform=True")
        return self.preimage_(self._scores_in(Z))

    @available_if(lambda self: self.fit_inverse_transform)
    def score(self, X: Any, y: Any = None) -> float:
        """Minus the rows' mean squared distance from their reconstructions."""
        values = self._dense(self._new_rows(X))
        errors = self.inverse_transform(self.projection_(values)) - values
        return -float(np.vdot(errors, errors)) / len(values)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _check_arguments(self) -> None:
        check_count("n_components", self.n_components, optional=True)
        if not callable(self.kernel):
            check_choice("kernel", self.kernel, KERNELS)
        if isinstance(self.gamma, str):
            check_choice("gamma", self.gamma, ("cv",))
            if self.kernel != "rbf" or self.n_components is None:
                raise ValueError("gamma='cv' needs kernel='rbf' and a number of components")
        elif self.gamma is not None:
            check_number("gamma", self.gamma, 0, 1e300)
        check_number("degree", self.degree)
        check_number("coef0", self.coef0, -np.inf)
        check_number("alpha", self.alpha or 0)
        check_number("tol", self.tol)
        check_count("max_iter", self.max_iter, optional=True)
        check_choice("eigen_solver", self.eigen_solver, ("auto", "dense", "arpack", "randomized"))
        check_choice("approximation", self.approximation, ("auto", "exact", "nystrom", "fourier"))
        check_count("n_features", self.n_features)
        check_number("n_features", self.n_features, 1, MOST_FEATURES)
        if self.approximation == "fourier" and self.kernel != "rbf":
            raise ValueError("random Fourier features need kernel='rbf'; try 'nystrom'")
        if self.kernel == "precomputed" and (
            self.fit_inverse_transform or self.approximation == "nystrom"
        ):
            raise ValueError("a precomputed kernel has no inverse transform and no approximation")

    def _method(self, values: Array) -> str:
        n_rows, n_columns = values.shape
        if self.kernel == "precomputed":
            kernel_pca.check_matrix(values)
            return "exact"
        if self.kernel == "linear" and n_columns <= n_rows:
            return "exact"
        if self.approximation == "exact" and n_rows > MOST_EXACT_ROWS:
            raise ValueError(
                f"exact kernel PCA takes at most {MOST_EXACT_ROWS:,} rows, not {n_rows:,}: "
                "use approximation='nystrom'"
            )
        if self.approximation != "auto":
            return self.approximation
        if n_rows <= AUTO_EXACT_ROWS:
            return "exact"
        message = f"with over {AUTO_EXACT_ROWS:,} rows, KernelPCA uses approximation='nystrom'"
        warn(message, LatentryWarning)
        return "nystrom"

    def _gamma(self, values: Array, rng: np.random.Generator) -> tuple[float, pd.DataFrame | None]:
        if self.gamma is None:
            return bandwidth(values) if self.kernel == "rbf" else 1 / values.shape[1], None
        if not isinstance(self.gamma, str):
            return float(self.gamma), None
        if len(values) < 2 * N_FOLDS:
            raise ValueError(f"gamma='cv' needs at least {2 * N_FOLDS} rows, not {len(values)}")
        gammas = bandwidth(values) * 2.0 ** np.arange(-5, 6)
        with single_threaded():
            errors = reconstruction_errors(values, gammas, self.n_components or 1, rng)
        means, ses = errors.mean(axis=1), errors.std(axis=1) / np.sqrt(errors.shape[1])
        # The widest kernels are all but linear PCA, so among equals the most local is taken.
        best = gammas[means <= means.min() + ses[means.argmin()]].max()
        return float(best), pd.DataFrame({"gamma": gammas, "error": means, "se": ses})

    def _features(
        self, values: Array, gamma: float, method: str, rng: np.random.Generator
    ) -> Features:
        if callable(self.kernel):
            kernel = Kernel(self.kernel, dict(self.kernel_params or {}))
        else:
            given = {"gamma": gamma, "degree": self.degree, "coef0": self.coef0}
            kernel = Kernel(self.kernel, {name: given[name] for name in KERNELS[self.kernel]})
        n_rows, n_columns = values.shape
        movable = self.kernel in ("rbf", "linear")  # once centred, these ignore the origin
        features = Features(kernel, values.mean(axis=0) if movable else np.zeros(n_columns))
        if not kernel.surely_definite:
            rows = np.arange(0, n_rows, n_rows // 300 + 1)
            part = values[rows]
            matrix = part[:, rows] if self.kernel == "precomputed" else kernel(part, part)
            if (share := kernel_pca.negative_share(matrix)) > 1e-5:
                warn(
                    f"the kernel is not positive definite: an eigenvalue is -{share:.2g} of the "
                    "largest in size, and the components leave such directions out",
                    DataWarning,
                )
        if method == "fourier":
            frequencies = fourier_frequencies(n_columns, self.n_features, gamma, rng)
            return replace(features, frequencies=frequencies)
        if method == "nystrom":
            rows = rng.choice(n_rows, min(self.n_features, n_rows), replace=False)
            return replace(features, landmarks=values[rows] - features.origin)
        return features

    def _decompose(
        self, features: Features, values: Array, method: str, rng: np.random.Generator
    ) -> tuple[kernel_pca.Components, int]:
        """The components, and how many passes over the kernel matrix they took."""
        if method != "exact" or (self.kernel == "linear" and features.size <= len(values)):
            k = self.n_components or features.size
            return kernel_pca.approximate(features, values, k, rng), 0
        passes = count()

        def solve(
            times: Callable[[Array], Array], size: int, k: int, rng: Any
        ) -> tuple[Array, Array]:
            counted = lambda block: (next(passes), times(block))[1]  # noqa: E731
            return leading_eigenpairs(counted, size, k, rng, self.tol or 1e-6, self.max_iter)

        solver = None if self.eigen_solver == "dense" else solve
        found = kernel_pca.exact(features, values, self.n_components or len(values), rng, solver)
        return found, next(passes)

    def _keeping(self, found: kernel_pca.Components) -> kernel_pca.Components:
        rank = int(np.count_nonzero(found.values))
        if not rank:
            raise ValueError("the centred kernel matrix is zero: the kernel tells no rows apart")
        if self.n_components is None or self.remove_zero_eig:
            return found.resized(rank)
        if rank < self.n_components:
            message = f"only {rank} of the {self.n_components} components have any variance"
            warn(f"{message}; the rest are zero", IdentificationWarning)
        return found.resized(self.n_components)
