"""SemanticFeatures with real models: planted listings, MovieLens cold start, and labelling speed.

LANGUAGE_MODEL names another Hugging Face model. Replies go to the usual cache, so a second run of
`planted` or `films` is quick and counts no calls.
"""

import os
import time

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer

import latentry as lt
from benchmarks.films import load_films
from benchmarks.harness import run
from benchmarks.listings import QUESTIONS, error_ratio, found, listings
from latentry.semantics import LocalModel, Templates
from latentry.semantics.prompts import read_answer

NAME = os.environ.get("LANGUAGE_MODEL", "google/flan-t5-base")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
FILM_QUESTIONS = [
    "Is the film a comedy?",
    "Is it an action film?",
    "Is the film for children?",
    "Was the film made before 1980?",
]


def planted():
    """100 listings to fit and 60 to predict: squared error over the mean's, attributes found."""
    Y, texts, truth = listings(160, seed=int(os.environ.get("SEED", 0)))
    for start, questions in {"the 4 true questions": QUESTIONS, "no questions": None}.items():
        fit = lt.SemanticFeatures(questions, NAME).fit(Y[:100], texts=texts[:100])
        yield {
            "from": start,
            "error": error_ratio(fit.predict(texts[100:]), Y[100:], Y[:100]),
            "found of 4": len(found(fit.labels_, truth[:100])),
            "calls": fit.n_calls_,
            "cap": fit.most_calls(texts[:100]),
        }


def films():
    """Cosine between the predicted and the true embedding of films that were not in the fit."""
    train, test = load_films(least_ratings=40).split(0.35)
    old, new = _described(train), _described(test)

    def row(name, predicted, **more):
        predicted = np.broadcast_to(predicted, test.embedding.shape)
        cosines = (predicted * test.embedding).sum(axis=1) / np.linalg.norm(predicted, axis=1)
        return {"method": name, "cosine": cosines.mean(), "se": cosines.sem(), **more}

    def ridge(known, unknown):
        return RidgeCV(np.logspace(-2, 3, 11)).fit(known, train.embedding).predict(unknown)

    yield row(f"mean of {len(old)} films, on {len(new)}", train.embedding.mean())
    for name, rounds in {"before mining": 0, "after mining": 2}.items():
        fit = lt.SemanticFeatures(FILM_QUESTIONS, NAME, rounds=rounds)
        fit.fit(train.embedding, texts=old)
        yield row(name, fit.predict(new), questions=len(fit.questions_), calls=fit.n_calls_)
        alone = fit.model_.predict(labels=fit.answers(new))
        yield row(f"{name}, BinaryFeatures.predict", alone)
    print(fit.trail_.to_string(), fit.error_rates_.to_string(), sep="\n")
    yield row("ridge on sentence embeddings", ridge(_embedded(old), _embedded(new)))
    yield row("ridge on the true genres", ridge(train.genres, test.genres))


def _described(films):
    genres = films.genres.apply(lambda row: ", ".join(row.index[row]) or "other", axis=1)
    return films.about["title"] + " (" + films.about["year"].astype(str) + "). Genres: " + genres


@torch.no_grad()
def _embedded(texts):
    tokenizer, network = (
        AutoTokenizer.from_pretrained(EMBEDDER),
        AutoModel.from_pretrained(EMBEDDER),
    )
    inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
    sums = (network(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1)
    return torch.nn.functional.normalize(sums).numpy()


def labelling():
    """Milliseconds a label for 64 listings, with the weights loaded and nothing cached."""
    _, texts, _ = listings(64, seed=1)
    pairs = zip(texts, QUESTIONS * 16, strict=True)
    prompts = [Templates().fill("label", text=text, question=question) for text, question in pairs]
    tokenizer, plain, results = AutoTokenizer.from_pretrained(NAME), None, []

    def loop(some):
        replies = (
            plain.generate(**tokenizer(p, return_tensors="pt"), max_new_tokens=4) for p in some
        )
        return [read_answer(tokenizer.decode(r[0], skip_special_tokens=True)) for r in replies]

    def ours(some):
        batches = (some[start : start + 32] for start in range(0, len(some), 32))
        return [read_answer(reply) for batch in batches for reply in local.answer(batch)]

    prompts.sort(key=len)
    for dtype in ("float32", "bfloat16"):
        plain = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=dtype)
        local = LocalModel(NAME, dtype=dtype)
        for name, method in {"one-at-a-time generate": loop, "LocalModel": ours}.items():
            method(prompts[:2])
            start = time.perf_counter()
            results.append(pd.Series(method(prompts)))
            took, same = time.perf_counter() - start, (results[-1] == results[0]).mean()
            yield {"method": name, "dtype": dtype, "ms": 1e3 * took / len(prompts), "same": same}


if __name__ == "__main__":
    run(planted, films, labelling)
