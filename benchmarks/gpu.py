"""Default fits on a CUDA card, beside the same machine's processors."""

import torch

import latentry as lt
from benchmarks.harness import planted, run, timed
from benchmarks.verbs import rows


def beside_the_host(kind, k, X):
    kind(k, device="cuda", max_iter=2).fit(X[:2000])  # loads the kernels
    (card, fit), (host, other) = (
        timed(lambda: kind(k, device=device).fit(X), 5, 2) for device in ("cuda", None)
    )
    return {
        "model": f"{kind.__name__}({k})",
        "shape": X.shape,
        "card_s": card,
        "host_s": host,
        "ratio": host / card,
        "nats_a_row_ahead": (fit.log_likelihood_ - other.log_likelihood_) / len(X),
    }


def gaussian():
    """factor analysis with 20% missing"""
    for n, d, k in (10_000, 50, 5), (1_000_000, 50, 5), (200_000, 500, 30):
        yield beside_the_host(lt.FactorAnalysis, k, planted(n, d, k, 0.2))


def others():
    """the other families, with 20% missing"""
    for kind, latents in (
        (lt.ICA, "laplace"),
        (lt.SparseCoding, "sparse"),
        (lt.BinaryFeatures, "binary"),
    ):
        yield beside_the_host(kind, 4, rows(500_000, 50, latents, 0.2))


if __name__ == "__main__" and torch.cuda.is_available():
    print(torch.cuda.get_device_name())
    run(gaussian, others)
