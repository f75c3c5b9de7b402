import latentry
from latentry.cli.check import as_data
from latentry.cli.common import Reply, command

HIDDEN = 0.2
FACTORS = 3


@command
def demo() -> Reply:
    """Hide cells of a real table, then fit, cross-check and impute. Needs no file."""
    import numpy as np
    from sklearn.datasets import load_wine

    truth = load_wine(as_frame=True).data
    hidden = np.random.default_rng(0).random(truth.shape) < HIDDEN
    X = truth.mask(hidden)
    model = latentry.FactorAnalysis(FACTORS).fit(X)
    result = latentry.crosscheck(model, X)
    lower, upper = model.impute_interval(X, 0.9)

    def error(filled: object) -> float:
        return float(np.sqrt((((filled - truth) / truth.std()).to_numpy()[hidden] ** 2).mean()))

    ours, means = error(model.impute(X)), error(X.fillna(X.mean()))
    coverage = float(((lower <= truth) & (truth <= upper)).to_numpy()[hidden].mean())
    text = f"""\
Wine: {len(X)} rows and {X.shape[1]} columns, with {hidden.sum()} cells hidden.
Factor analysis with {FACTORS} factors: log-likelihood {model.log_likelihood_:.2f}.

{result}

Error on the hidden cells, in standard deviations: {ours:.2f} (column means: {means:.2f}).
The 90% intervals hold {coverage:.0%} of them."""
    data = {
        "log_likelihood": model.log_likelihood_,
        "rmse": ours,
        "rmse_of_means": means,
        "coverage": coverage,
    }
    return Reply(text, data | as_data(result), result.passed)
