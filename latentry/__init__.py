"""Linear latent-variable models: fitted by closed-form EM, cross-checked by Pyro."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each public name and its module, which is imported on first use.
_HOMES = {
    "PCA": "estimators.pca",
    "PPCA": "estimators.ppca",
    "FactorAnalysis": "estimators.factor_analysis",
    "ICA": "estimators.ica",
    "SparseCoding": "estimators.sparse_coding",
    "FastICA": "estimators.fastica",
    "BinaryFeatures": "estimators.binary_features",
    "Imputer": "estimators.imputer",
    "MatrixFactorization": "estimators.matrix_factorization",
    "KernelPCA": "estimators.kernel_pca",
    "RobustPCA": "estimators.robust_pca",
    "GeneralizedPCA": "estimators.generalized_pca",
    "SubspaceClustering": "estimators.subspace_clustering",
    "VAE": "estimators.vae",
    "SemanticFeatures": "semantics.features",
    "load": "estimators.storage",
    "read_table": "data.reading",
    "crosscheck": "analysis.crosscheck",
    "study": "analysis.study",
    "pool": "analysis.pooling",
    "select": "analysis.selection",
    "advise": "analysis.advice",
    "compare": "analysis.comparison",
    "report": "analysis.report",
    "Prior": "priors",
    "diagnose": "analysis.diagnostics",
    "Rotation": "methods.rotation",
    "kmo": "analysis.adequacy",
    "bartlett": "analysis.adequacy",
    "Elbo": "core",
    "LatentryWarning": "core",
    "ConvergenceWarning": "core",
    "DataWarning": "core",
    "IdentificationWarning": "core",
}

__all__ = [*_HOMES, "plot"]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("latentry.analysis.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'latentry' has no attribute {name!r}")
    return getattr(import_module(f"latentry.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
