"""The variational autoencoder."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

import numpy as np

from latentry.core import (
    ConvergenceWarning,
    IdentificationWarning,
    Linear,
    Run,
    Settings,
    listing,
    warn,
)
from latentry.data.devices import to_device, to_host
from latentry.estimators.base import check_choice, check_count, check_number
from latentry.estimators.binary_features import BinaryFeatures
from latentry.estimators.factor_analysis import FactorAnalysis
from latentry.estimators.gaussian import HEYWOOD
from latentry.estimators.generative import Generative, label_keywords
from latentry.estimators.history import History
from latentry.estimators.linear import LinearModel
from latentry.estimators.progress import progress_line
from latentry.inference.isolation import isolated
from latentry.inference.training import train
from latentry.models.vae import Autoencoder, GaussianAutoencoder, noise_of
from latentry.models.vae_binary import BinaryAutoencoder


class VAE(History, Generative):
    """Latents with a nonlinear decoder and an amortised guide, trained by minibatch SVI.

    Training starts from the linear fit, and keeps whichever weights best explain rows that it
    holds aside, so data with no curvature gets the linear model back. Cells may be missing.

    Parameters
    ----------
    n_components : int
    hidden : tuple of int
        The widths of the decoder's hidden layers; the encoder mirrors them. ``()`` is linear.
    latent : {"gaussian", "binary"}
        The linear fit is `FactorAnalysis` or `BinaryFeatures`. Binary latents take ``labels=``.
    n_top : int
        The size of a second layer of latents, which sets the prior of the first; 0 is none.
    decoder : {"network", "kernel"}
        ``"kernel"`` is linear in ``z`` and ``n_features`` random Fourier features of it.
        ``hidden`` then shapes only the encoder.
    n_features : int
    init : {"linear", "random"}
    validation_fraction : float
        The share of rows, up to 1,000 of them, that judge the fit and are not trained on. With
        0, or with a linear decoder and one layer, the training rows judge it.
    batch_size, learning_rate
        Of Adam. The rate starts at 0.01 (0.025 for a linear decoder) and halves whenever the
        judged ELBO stalls. The fourth stall ends the fit.
    max_iter : int
        The most iterations, of 50 steps each.
    tol : float or None
        The least gain, in nats a row, that is not a stall: 0.002, or 0.0003 for a linear decoder.
    n_init : int or None
        Keep the best of so many runs. All but the first start at random. None is one run, or
        three if the first finds curvature and yet leaves half of some column unexplained.
    progress : bool or None
        None shows a line on a terminal if the fit is long.
    random_state : int, Generator or None

    Attributes
    ----------
    log_likelihood_ : float
        The ELBO of all rows of the fit.
    history_ : DataFrame
        The terms of the judged rows, scaled up to all rows, at the start and after each
        iteration. The last line is for all rows, at the weights that were kept.
    linear_ : the linear fit
    noise_variance_, mean_, loadings_, components_, converged_, n_iter_, n_parameters_

    Examples
    --------
    >>> import latentry as lt, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> t = rng.normal(size=500)
    >>> X = np.column_stack([t, t**2, np.sin(2 * t)]) + 0.1 * rng.normal(size=(500, 3))
    >>> fit = lt.VAE(1, hidden=(32,)).fit(X)
    >>> fit.score(X) > fit.linear_.score(X) + 1
    True
    """

    _first_iteration = 0

    def __init__(
        self,
        n_components: int = 2,
        *,
        hidden: Sequence[int] = (64, 64),
        latent: str = "gaussian",
        n_top: int = 0,
        decoder: str = "network",
        n_features: int = 128,
        init: str = "linear",
        validation_fraction: float = 0.1,
        batch_size: int = 128,
        learning_rate: float | None = None,
        max_iter: int = 500,
        tol: float | None = None,
        n_init: int | None = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.hidden = hidden
        self.latent = latent
        self.n_top = n_top
        self.decoder = decoder
        self.n_features = n_features
        self.init = init
        self.validation_fraction = validation_fraction
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.n_init = n_init
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, labels: Any = None) -> Self:
        """Fit to rows in which NaN marks a missing cell. ``y`` is ignored.

        ``labels`` are yes/no labels of binary latents, as `BinaryFeatures` takes them.
        """
        self._check_arguments()
        rng = np.random.default_rng(self.random_state)
        side = label_keywords(labels, self.latent == "binary")
        linear = self._fit_linear(X, side, rng)
        table = linear._table(X, **side)
        data = linear._tensors(table)
        n_waves = self.n_features if self.decoder == "kernel" else 0
        shape = (linear.n_components_, tuple(map(int, self.hidden)), int(self.n_top), int(n_waves))
        pair = _pair(self.latent, *shape)
        held = self.validation_fraction if pair.nonlinear or pair.n_top else 0
        rate, tol = (0.01, 2e-3) if pair.nonlinear else (0.025, 3e-4)
        rate, tol = self.learning_rate or rate, tol if self.tol is None else self.tol
        with progress_line("VAE", self.progress) as show, isolated(rng):
            report = lambda run: show(f"iteration {len(run.history) - 1}")  # noqa: E731
            settings = Settings(self.max_iter, tol, self.n_init, report=report)
            inits = chain([self.init], repeat("random"))
            starts = (self._start(init, pair, linear, rng) for init in inits)
            run = train(pair, starts, data, settings, self.batch_size, rate, held)
        self.linear_, self.weights_ = linear, to_host(run.params)
        self.architecture_, self.n_components_ = (self.latent, *shape), pair.k
        self._note_columns(table)
        self._keep(run, X, labels, data)
        return self

    def fit_transform(self, X: Any, y: Any = None, labels: Any = None) -> Any:
        """Fit, and give the rows' scores."""
        return self.fit(X, labels=labels).transform(X, labels=labels)

    @property
    def n_parameters_(self) -> int:
        """The trained weights of the model, without the guide's."""
        not_model = ("reader", "encoder", "up", "fixed")
        return sum(w.size for name, w in self.weights_.items() if not name.startswith(not_model))

    def _pair(self) -> Autoencoder:
        return _pair(*self.architecture_)

    def _component_names(self) -> list[Any]:
        named = self.architecture_[0] == "binary"
        return self.linear_._component_names() if named else super()._component_names()

    def _check_arguments(self) -> None:
        for name in ("n_components", "n_features", "batch_size", "max_iter"):
            check_count(name, getattr(self, name))
        check_count("n_init", self.n_init, optional=True)
        if not isinstance(self.hidden, tuple | list):
            raise TypeError(f"hidden must be a tuple of widths, such as (64,), not {self.hidden!r}")
        for width in self.hidden:
            check_count("a width in hidden", width)
        check_count("n_top", self.n_top, least=0)
        check_choice("latent", self.latent, ("gaussian", "binary"))
        check_choice("decoder", self.decoder, ("network", "kernel"))
        check_choice("init", self.init, ("linear", "random"))
        check_number("validation_fraction", self.validation_fraction, 0, 0.5)
        check_number(
            "learning_rate", 1 if self.learning_rate is None else self.learning_rate, 1e-8, 1
        )
        check_number("tol", 0 if self.tol is None else self.tol)

    def _fit_linear(self, X: Any, side: dict[str, Any], rng: np.random.Generator) -> LinearModel:
        binary = partial(BinaryFeatures, noise="per_column")
        kind = binary if self.latent == "binary" else FactorAnalysis
        linear = kind(self.n_components, progress=False, random_state=int(rng.integers(2**31)))
        with warnings.catch_warnings():  # these would be about the start, and not about the end
            warnings.simplefilter("ignore", IdentificationWarning)
            warnings.simplefilter("ignore", ConvergenceWarning)
            return linear.fit(X, **side)

    def _start(
        self, init: str, pair: Autoencoder, linear: LinearModel, rng: np.random.Generator
    ) -> Any:
        fitted = linear.params_
        if init == "random":
            loadings = 0.3 * rng.standard_normal(fitted.loadings.shape) / np.sqrt(pair.k)
            zeros = np.zeros(len(loadings))
            return pair.start(to_device(Linear(loadings, zeros, zeros + 1), "cpu"))
        start = pair.start(to_device(Linear(fitted.loadings, fitted.mean, fitted.noise), "cpu"))
        if self.latent == "binary":
            start["prior_logits"] = to_device(fitted.logits.clip(-20, 20), "cpu")
        return start

    def _keep(self, run: Run, X: Any, labels: Any, data: Any) -> None:
        scaling, n_rows = self.linear_.scaling_, len(data.values)
        stages = np.array(run.history) * n_rows
        stages[:, ::3] -= np.mean(scaling.log_volume(to_host(data.observed))) * n_rows
        self.terms_ = np.vstack([stages, self.elbo(X, labels=labels)])
        self.converged_, self.n_iter_ = run.converged, len(run.history) - 1
        if not run.converged:
            message = f"VAE had not converged after {self.n_iter_} iterations; raise max_iter"
            warn(message, ConvergenceWarning)
        k, names = self.n_components_, np.array(self._labels, dtype=object)[scaling.kept]
        exact = to_host(noise_of(run.params)) < HEYWOOD
        if self.latent == "gaussian" and k >= min(len(names), n_rows - 1):
            size = f"{n_rows} rows and {len(names)} columns"
            warn(f"{size} cannot identify {k} components; use fewer", IdentificationWarning)
        elif exact.any():
            message = f"the noise of column {listing(names[exact])} goes to zero"
            warn(f"{message}: the latents reproduce it exactly", IdentificationWarning)


def _pair(latent: str, *shape: Any) -> Autoencoder:
    return (BinaryAutoencoder if latent == "binary" else GaussianAutoencoder)(*shape)
