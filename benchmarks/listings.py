"""Generated house listings: text and numbers that come from the same planted attributes."""

import numpy as np
import pandas as pd

# For each attribute: its question, ways to say that a house has it, and ways to say it has not.
ATTRIBUTES = {
    "pool": (
        "Does the house have a swimming pool?",
        ["It has a heated pool.", "There is a swimming pool.", "Swim in your own pool."],
        ["There is no pool.", "", "", ""],
    ),
    "garage": (
        "Does the house have a garage?",
        ["It has a double garage.", "A garage is included.", "Park in the attached garage."],
        ["Street parking only.", "", "", ""],
    ),
    "sea": (
        "Is the house near the sea?",
        ["It overlooks the ocean.", "The beach is steps away.", "It stands right by the sea."],
        ["It lies far inland.", "", "", ""],
    ),
    "repairs": (
        "Does the house need repairs?",
        ["It needs major repairs.", "The roof leaks and needs repairs.", "It is badly run down."],
        ["It is in perfect condition.", "Newly renovated.", "", ""],
    ),
}
QUESTIONS = [question for question, _, _ in ATTRIBUTES.values()]
OPENINGS = ["Brick house.", "Family house.", "House for sale.", "Two-storey house.", "Old house."]
CLOSINGS = ["Call today.", "Viewings on Sunday.", "Offers welcome.", "", ""]
COLUMNS = ["price", "rent", "upkeep", "insurance", "energy", "days_listed", "visits", "offers"]


def listings(n_rows, seed=0, noise=0.7):
    """Numbers, texts and the true attributes. Each attribute adds its own effect to the numbers."""
    rng = np.random.default_rng(seed)
    effects = rng.normal(0, 1.5, (len(ATTRIBUTES), len(COLUMNS)))
    texts, rows, truth = [], [], []
    for _ in range(n_rows):  # row by row, so that more rows start with the same ones
        has = rng.random(len(ATTRIBUTES)) < 0.4
        ways = zip(has, ATTRIBUTES.values(), strict=True)
        said = rng.permutation([rng.choice(yes if on else no) for on, (_, yes, no) in ways])
        texts.append(" ".join(filter(None, [rng.choice(OPENINGS), *said, rng.choice(CLOSINGS)])))
        rows.append(10 + has @ effects + rng.normal(0, noise, len(COLUMNS)))
        truth.append(has)
    return pd.DataFrame(rows, columns=COLUMNS), texts, pd.DataFrame(truth, columns=[*ATTRIBUTES])


def error_ratio(predicted, actual, training):
    """The squared error of the predictions, over that of the training rows' mean."""
    actual = np.asarray(actual)
    errors = (np.asarray(predicted) - actual, np.asarray(training).mean(axis=0) - actual)
    return (errors[0] ** 2).sum() / (errors[1] ** 2).sum()


def found(labels, truth):
    """The attributes that some question's answers, or their opposites, match in 85% of rows."""
    matches = {name: labels.eq(truth[name].to_numpy(), axis=0).mean() for name in truth}
    return [name for name, match in matches.items() if (abs(match - 0.5) >= 0.35).any()]
