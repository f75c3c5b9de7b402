# The public names. Type checkers read this file, and so does the lazy loader.

from .analysis import plot as plot
from .analysis.adequacy import bartlett as bartlett
from .analysis.adequacy import kmo as kmo
from .analysis.advice import advise as advise
from .analysis.comparison import compare as compare
from .analysis.crosscheck import crosscheck as crosscheck
from .analysis.diagnostics import diagnose as diagnose
from .analysis.pooling import pool as pool
from .analysis.report import report as report
from .analysis.selection import select as select
from .analysis.study import study as study
from .core import ConvergenceWarning as ConvergenceWarning
from .core import DataWarning as DataWarning
from .core import Elbo as Elbo
from .core import IdentificationWarning as IdentificationWarning
from .core import LatentryWarning as LatentryWarning
from .data.reading import read_table as read_table
from .estimators.binary_features import BinaryFeatures as BinaryFeatures
from .estimators.factor_analysis import FactorAnalysis as FactorAnalysis
from .estimators.fastica import FastICA as FastICA
from .estimators.generalized_pca import GeneralizedPCA as GeneralizedPCA
from .estimators.ica import ICA as ICA
from .estimators.imputer import Imputer as Imputer
from .estimators.kernel_pca import KernelPCA as KernelPCA
from .estimators.matrix_factorization import MatrixFactorization as MatrixFactorization
from .estimators.pca import PCA as PCA
from .estimators.ppca import PPCA as PPCA
from .estimators.robust_pca import RobustPCA as RobustPCA
from .estimators.sparse_coding import SparseCoding as SparseCoding
from .estimators.storage import load as load
from .estimators.subspace_clustering import SubspaceClustering as SubspaceClustering
from .estimators.vae import VAE as VAE
from .methods.rotation import Rotation as Rotation
from .priors import Prior as Prior
from .semantics.features import SemanticFeatures as SemanticFeatures

__version__: str
