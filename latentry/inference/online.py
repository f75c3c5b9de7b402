"""Stochastic EM: the M-step from a running average of the statistics of batches."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from latentry.core import Elbo, Rows, stored
from latentry.data.rows import OneBlock
from latentry.inference.closed_form.form import ClosedForm
from latentry.inference.em import evaluate

# Minibatches between looks at the ELBO of a fixed sample, and the gain a row that is worth more.
STAGE = 5
STAGE_GAIN = 2e-3
MOST_STAGES = 100
# A row weighs as this power of its place in the stream, as early ones met poorer parameters.
FORGETTING = 2


@stored("stream")
@dataclass(frozen=True)
class Stream:
    """Parameters, and the numbers in statistics that stand for ``n_rows`` rows."""

    params: Any
    sums: list[Any]
    n_rows: int

    @classmethod
    def of(cls, params: Any, statistics: Any, n_rows: int) -> Stream:
        return cls(params, list(_numbers(statistics)), n_rows)


def update(form: ClosedForm, stream: Stream, batch: Rows) -> tuple[Stream, Any, Elbo]:
    """Take in a batch. Also gives the statistics, and their estimate of all rows' ELBO."""
    new = evaluate(form, batch, stream.params).statistics
    n_rows = stream.n_rows + batch.n_rows
    old_weight = (stream.n_rows / n_rows) ** FORGETTING
    new_weight = (n_rows - old_weight * stream.n_rows) / batch.n_rows
    pairs = zip(stream.sums, _numbers(new), strict=True)
    mixed = (None if now is None else old_weight * then + new_weight * now for then, now in pairs)
    statistics = _rebuilt(new, mixed)
    elbo = form.terms(stream.params, statistics)
    params, statistics = form.absorb(stream.params, statistics)
    return Stream.of(params, statistics, n_rows), statistics, elbo


def warm_up(
    form: ClosedForm, rows: Rows, start: Any, batch_size: int, rng: np.random.Generator
) -> Any:
    """Parameters near the optimum from random minibatches, for full passes to finish."""

    def drawn(size: int) -> OneBlock:
        return OneBlock(rows.sample(size, int(rng.integers(2**63))), min(size, rows.n_rows))

    watched = drawn(max(batch_size, 2000))
    best = evaluate(form, watched, start)
    stream = Stream.of(start, best.statistics, watched.n_rows)
    for _ in range(MOST_STAGES):
        try:
            for _ in range(STAGE):
                stream = update(form, stream, drawn(batch_size))[0]
        except np.linalg.LinAlgError:  # no batch has yet observed some rare column
            break
        point = evaluate(form, watched, stream.params)
        gain, best = point.height - best.height, point if point.height > best.height else best
        if not gain > STAGE_GAIN * watched.n_rows:
            break
    return best.params


def _numbers(statistics: Any) -> Iterator[Any]:
    if is_dataclass(statistics):
        for field in fields(statistics):
            yield from _numbers(getattr(statistics, field.name))
    else:
        yield statistics


def _rebuilt(like: Any, numbers: Iterator[Any]) -> Any:
    if not is_dataclass(like):
        return next(numbers)
    return type(like)(*(_rebuilt(getattr(like, field.name), numbers) for field in fields(like)))  # type: ignore[misc]
