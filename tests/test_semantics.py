"""The logic of SemanticFeatures, with a scripted model. Real ones are in test_language_models."""

import json
import pickle
import re
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import Ridge

import latentry as lt
from benchmarks.listings import QUESTIONS, error_ratio, found, listings
from latentry.semantics import LocalModel, ServerModel, Templates
from latentry.semantics.leads import Leads
from latentry.semantics.prompts import read_answer, read_question
from latentry.semantics.readout import PENALTIES, Numbers

Y, TEXTS, TRUTH = listings(200)
MEANINGS = dict(
    zip(
        QUESTIONS,
        ["(?<!no) pool", "garage", "ocean|beach|the sea", "repairs|run down"],
        strict=True,
    )
)
KEY = "sk-made-up-for-this-test"
quietly = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")


class Script:
    """Answers by looking for words, and writes the questions that it was given."""

    identity = "script"

    def __init__(self, writes="I cannot.", spoil=lambda prompt, reply: reply):
        self.writes, self.spoil, self.asked, self.shown = writes, spoil, [], []

    def answer(self, prompts):
        replies = [self.spoil(prompt, self.reply(prompt)) for prompt in prompts]
        self.asked += prompts
        return replies

    def write(self, prompts):
        self.shown += prompts
        return [self.writes] * len(prompts)

    @staticmethod
    def reply(prompt):
        text, _, question = prompt.partition("\nQuestion: ")
        words = re.sub(r"Does the text mention |\?", "", question).replace(" or ", "|")
        return "Yes." if re.search(MEANINGS.get(question, words), text, re.I) else "no"


@pytest.fixture(autouse=True)
def _own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def fitted(questions=QUESTIONS, model=None, rows=Y, texts=TEXTS, **settings):
    return lt.SemanticFeatures(questions, model or Script(), **settings).fit(rows, texts=texts)


def test_the_numbers_correct_wrong_answers_and_measure_how_many():
    wrong = set(TEXTS[::5])

    def spoil(prompt, reply):
        flip = "garage?" in prompt and prompt.split("\n")[1][6:] in wrong
        return {"no": "yes", "Yes.": "no"}[reply] if flip else reply

    fit = fitted(model=Script(spoil=spoil))
    planted = (fit.labels_.to_numpy() != TRUTH).mean()
    assert planted["garage"] >= 0.2
    assert np.allclose(fit.error_rates_, planted, atol=0.02)
    assert fit.error_rates_.index.tolist() == fit.questions_ == QUESTIONS
    assert ((fit.features_.to_numpy() > 0.5) == TRUTH).mean(axis=None) > 0.99


def test_one_weak_question_keeps_its_meaning_beside_stronger_attributes():
    assert fitted(QUESTIONS[:1]).error_rates_.item() < 0.05


def test_a_new_text_is_predicted_and_explained():
    fit = fitted(rows=Y[:120], texts=TEXTS[:120])
    new = pd.Series(TEXTS, Y.index)[120:]
    predicted = fit.predict(new)
    assert predicted.index.equals(new.index) and predicted.columns.equals(Y.columns)
    oracle = Ridge(1e-9).fit(TRUTH[:120], Y[:120]).predict(TRUTH[120:])
    errors = [error_ratio(rows, Y[120:], Y[:120]) for rows in (predicted, oracle)]
    assert errors[0] == pytest.approx(errors[1], abs=0.005)
    assert np.allclose(predicted, fit.offset_ + fit.answers(new) @ fit.effects_)
    why = fit.explain("By the beach, with a garage.")
    assert why.index.get_level_values("answer").tolist() == ["", "no", "yes", "yes", "no"]
    assert np.allclose(why.sum(), fit.predict("By the beach, with a garage.").iloc[0])
    assert np.allclose(fit.predict([None, ""]), Y[:120].mean())
    assert fit.predict([]).shape == (0, 8)


@given(st.integers(0, 1000))
def test_held_out_errors_are_those_of_fits_without_each_row(seed):
    rng = np.random.default_rng(seed)
    labels = 1.0 * (rng.random((15, 2)) < 0.5)
    values = labels @ rng.normal(size=(2, 1)) + rng.normal(size=(15, 1))
    values[0] = np.nan
    numbers = Numbers(values)

    def errors(penalty):
        A, y = np.c_[labels, np.ones(15)], numbers.values[:, 0]
        for row in range(1, 15):
            rest = np.setdiff1d(range(1, 15), row)
            gram = A[rest].T @ A[rest] + np.diag([penalty, penalty, 0])
            yield (A[row] @ np.linalg.solve(gram, A[rest].T @ y[rest]) - y[row]) ** 2

    best = min((list(errors(penalty)) for penalty in PENALTIES), key=sum)
    assert np.allclose(numbers.fit(labels)[1], [0, *best])


@quietly
def test_units_gaps_and_a_constant_column_change_nothing_else():
    gappy = Y.mask(np.random.default_rng(0).random(Y.shape) < 0.1)
    units = np.geomspace(1e-3, 1e3, 8)
    before = gappy.copy()
    plain, other = fitted(rows=gappy), fitted(rows=(gappy * units + 1e6).assign(flat=0.1))
    assert gappy.equals(before)
    assert np.allclose(other.effects_, (plain.effects_ * units).assign(flat=0), rtol=1e-4)
    assert np.allclose(other.error_rates_, plain.error_rates_, atol=1e-3)
    assert isinstance(fitted(rows=Y.to_numpy()).predict(TEXTS[:2]), np.ndarray)
    assert fitted(rows=Y[["energy"]]).effects_.idxmin().item() == QUESTIONS[1]


def test_texts_follow_the_index():
    texts = pd.Series(TEXTS).sample(frac=1, random_state=0)
    assert fitted(rows=Y[50:], texts=texts).labels_.equals(fitted().labels_[50:])


def test_a_second_run_asks_nothing_and_a_new_wording_asks_only_itself():
    first, second, third, distinct = Script(), Script(), Script(), len(set(TEXTS))
    assert fitted(model=first).n_calls_ == len(first.asked) == 4 * distinct
    assert fitted(model=second).n_calls_ == len(second.asked) == 0
    fitted([*QUESTIONS[:3], "Does the text mention repairs?"], third)
    assert len(third.asked) == distinct and all("mention repairs" in p for p in third.asked)
    third.identity = "another"
    assert fitted(model=third).n_calls_ == fitted(cache=False).n_calls_ == 4 * distinct


@pytest.mark.parametrize("workers", [1, 4])
def test_a_run_that_stops_loses_no_answer(workers):
    def fail(prompt, reply):
        if len(first.asked) >= 100:
            raise KeyboardInterrupt
        return reply

    first, second = Script(spoil=fail), Script()
    first.workers = workers
    with pytest.raises(KeyboardInterrupt):
        fitted(model=first)
    fitted(model=second)
    assert len(first.asked) >= 100 and not set(first.asked) & set(second.asked)
    assert len(first.asked + second.asked) == 4 * len(set(TEXTS))


@pytest.mark.parametrize(
    ("replies", "answer"),
    [
        (["yes", " Yes, it has.", "**YES**", "Answer: yes", "<think>no</think>\nYes"], 1),
        (["no", "No.", "The answer is no", "No it does not"], 0),
        (["", "Maybe", "Nobody knows", "Not sure", "No idea", "yes/no", "<think>yes"], np.nan),
    ],
)
def test_only_yes_and_no_are_answers(replies, answer):
    np.testing.assert_equal([read_answer(reply) for reply in replies], [answer] * len(replies))


def test_only_a_yes_no_question_is_taken_from_a_reply():
    assert read_question('Sure! Here it is:\n1. **"is it old?"** It works.') == "Is it old?"
    assert read_question("What is the name of the pool?") is read_question("Yes") is None


def test_other_replies_and_empty_texts_are_missing_labels():
    vague = Script(spoil=lambda prompt, reply: "Perhaps" if "Brick" not in prompt else reply)
    with pytest.warns(lt.DataWarning, match="neither yes nor no"):
        fit = fitted(model=vague, texts=[None, np.nan, " ", *TEXTS[3:]])
    unknown = [row < 3 or "Brick" not in text for row, text in enumerate(TEXTS)]
    assert fit.labels_.isna().eq(unknown, axis=0).all(axis=None)
    assert ((fit.features_.to_numpy() > 0.5) == TRUTH).mean(axis=None) > 0.95
    with pytest.raises(ValueError, match="never said yes or no"):
        fitted(model=Script(spoil=lambda *_: "Hm"), cache=False)


def test_templates_can_be_replaced_and_take_texts_as_they_are():
    model = Script()
    fit = fitted(model=model, templates={"new_item": 'New {"a": 1} {text}\nQuestion: {question}'})
    assert not any("New {" in prompt for prompt in model.asked)
    fit.predict("{question} {0}")
    assert model.asked[-1].startswith('New {"a": 1} {question} {0}\nQuestion: Does')
    for bad, message in [("{text}", "needs {question}"), ("{text}{question}{x}", "no field {x}")]:
        with pytest.raises(ValueError, match=message):
            Templates(label=bad)


def test_mining_from_nothing_finds_the_attributes_within_its_cap():
    model = Script()
    fit = fitted(None, model)
    assert len(found(fit.labels_, TRUTH)) == 4
    assert fit.n_calls_ == len(model.asked + model.shown) <= fit.most_calls(TEXTS)
    kept = fit.trail_[fit.trail_["kept"]]
    assert kept["error"].iloc[0] == 1 and kept["error"].is_monotonic_decreasing
    again = fitted(None)
    assert again.n_calls_ == 0 and again.trail_.equals(fit.trail_)


def test_mining_rewords_a_narrow_question_and_drops_a_useless_one():
    narrow, useless = "Does the text mention beach or ocean?", "Does the text mention Sunday?"
    model = Script(writes=QUESTIONS[2])
    fit = fitted([narrow, useless, QUESTIONS[1]], model, rounds=1, proposals=0)
    assert fit.questions_ == [QUESTIONS[2], QUESTIONS[1]]
    steps = fit.trail_[fit.trail_["kept"]][["action", "question", "replaces", "source"]]
    assert steps.to_numpy().tolist()[1:] == [
        ["reword", QUESTIONS[2], narrow, "separate"],
        ["drop", useless, "", ""],
    ]
    others, chosen = max(model.shown, key=len).split("Chosen texts")
    assert "the sea" in chosen.split("\n")[1] and not re.search("beach|ocean|the sea", others)


def test_the_sides_are_the_surest_rows_with_the_mislabelled_ones_in_turn():
    q = np.linspace(0, 1, 40)
    labels = np.where(np.isin(np.arange(40), [25, 30]), 0, q > 0.5)
    leads = Leads(["a text"] * 40, np.arange(40))
    lead = leads.of_feature(q, q, labels)
    assert lead.yes[:5].tolist() == [30, 39, 25, 38, 37] and lead.no[:2].tolist() == [0, 1]
    assert leads.of_feature(q, q, q > 0.5) is None


@quietly
def test_the_rows_that_judge_are_never_shown_and_noise_yields_few_questions():
    texts = [f"#{row}# {text}" for row, text in enumerate(TEXTS)]
    counts = []
    for seed in range(4):
        model, noise = Script(), np.random.default_rng(seed).normal(size=(200, 4))
        counts.append(len(fitted(None, model, noise, texts, cache=False).questions_))
        held_out = np.random.default_rng(0).permutation(200)[100:]
        shown = set(map(int, re.findall(r"#(\d+)#", " ".join(model.shown))))
        assert shown and shown.isdisjoint(held_out)
    assert sum(counts) <= 1


def test_with_no_useful_question_the_prediction_is_the_mean(tmp_path):
    with pytest.warns(lt.IdentificationWarning, match="found no question"):
        fit = fitted(None, texts=["the same"] * 200)
    fit.save(tmp_path / "fit")
    assert np.allclose(fit.explain("new"), Y.mean()) and fit.error_rates_.empty
    assert np.allclose(fit.predict(["new"]), Y.mean())


def test_the_cap_holds():
    model = Script()
    with pytest.raises(ValueError, match="max_calls is 500"):
        fitted(model=model, max_calls=500)
    assert not model.asked
    with pytest.warns(lt.ConvergenceWarning, match="mining stopped early"):
        fit = fitted(None, model, max_calls=500)
    assert len(model.asked + model.shown) <= fit.most_calls(TEXTS) == 500 and fit.questions_


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": TEXTS[:5]}, "200 rows of data but 5 texts"),
        ({"texts": None}, "texts="),
        ({"texts": [*TEXTS[:-1], 7]}, "row 199 is 7"),
        ({"texts": pd.DataFrame(TEXTS)}, "not a DataFrame"),
        ({"texts": pd.Series(TEXTS, range(1, 201))}, "index differs"),
        ({"texts": [""] * 200}, "every text is empty"),
        ({"rows": Y.assign(gone=np.nan)}, "'gone'"),
        ({"rows": Y.assign(far=np.inf)}, "row 0, column 'far' holds inf"),
        ({"rows": Y[:10], "texts": TEXTS[:10], "rounds": 1}, "at least 20 rows"),
        ({"questions": ["A?", "A? "]}, "given twice"),
        ({"questions": [""]}, "must be some text"),
        ({"questions": [], "rounds": 0}, "no questions"),
        ({"rounds": -1}, "at least 0"),
        ({"model": len}, "identity, answer and write"),
        ({"cache": 3}, "must be a folder"),
    ],
)
def test_bad_input_is_named_before_any_call(arguments, message):
    model = Script()
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(**{"model": model, **arguments})
    assert not model.asked


def test_a_damaged_cache_is_named(tmp_path):
    (tmp_path / "replies.sqlite").write_text("not a database, and longer than its header " * 9)
    with pytest.raises(OSError, match=r"cannot use .*replies\.sqlite"):
        fitted(cache=tmp_path)


def test_a_saved_fit_keeps_a_local_model_but_no_text(tmp_path):
    fit = fitted(None, rounds=1, templates=Templates(new_item="{text}\nQuestion: {question}"))
    expected = fit.predict(TEXTS[:5])
    fit.set_params(language_model=LocalModel("a/b", dtype="float32")).save(tmp_path / "fit")
    back = lt.load(tmp_path / "fit")
    assert back.get_params() == fit.get_params() and back.trail_.equals(fit.trail_)
    assert back.set_params(language_model=Script()).predict(TEXTS[:5]).equals(expected)
    assert TEXTS[0].encode() not in (tmp_path / "fit").read_bytes()


@pytest.mark.slow
def test_the_core_imports_none_of_it():
    code = (
        "import sys, latentry.cli, latentry as lt; lt.BinaryFeatures, lt.select, lt.load;"
        "assert 'latentry.semantics' not in sys.modules; lt.SemanticFeatures;"
        "assert not {'transformers', 'openai', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class Handler(BaseHTTPRequestHandler):
    """The scripted model as a server, which first gives each of its ``faults``."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request))
        reply = {
            "choices": [{"message": {"content": Script.reply(request["messages"][0]["content"])}}]
        }
        status = self.server.faults.pop() if self.server.faults else None
        body = json.dumps({"error": self.headers["Authorization"]} if status else reply).encode()
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    pytest.importorskip("openai")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.faults = [], []
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def test_requests_are_retried_and_the_key_goes_only_to_the_server(server, tmp_path, caplog):
    caplog.set_level("DEBUG")
    server.faults = [429, 503]
    options = {"max_tokens": None, "seed": 1}
    model = ServerModel("m", server.url, api_key=KEY, workers=3, options=options)
    fit = clone(lt.SemanticFeatures(QUESTIONS[1], model)).fit(Y[:40], texts=TEXTS[:40])
    assert (fit.labels_.iloc[:, 0] == TRUTH["garage"][:40]).all()
    assert len(server.seen) == fit.n_calls_ + 2
    assert {key for _, key, _ in server.seen} == {f"Bearer {KEY}"}
    assert server.seen[0][2].keys() == {"model", "messages", "temperature", "seed"}
    fit.save(tmp_path / "fit")
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 2 and not any(b"127.0.0.1" in file for file in files)
    for kept in [*files, pickle.dumps(fit), repr(fit).encode(), caplog.text.encode()]:
        assert KEY.encode() not in kept
    with pytest.raises(ValueError, match="set_params"):
        lt.load(tmp_path / "fit").predict("A garage.")


@pytest.mark.parametrize(("status", "message"), [(401, "401"), (307, "307"), (200, "not a chat")])
def test_a_refusal_is_reported_without_the_key(server, monkeypatch, status, message):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.faults = [status]
    with pytest.raises(ConnectionError, match=message) as caught:
        fitted(model=ServerModel("m", workers=1))
    assert KEY not in "".join(traceback.format_exception(caught.value))
    assert [seen[:2] for seen in server.seen] == [("/v1/chat/completions", f"Bearer {KEY}")]


def test_there_is_no_default_server():
    with pytest.raises(ValueError, match="name the server"):
        ServerModel("m", api_key=KEY)
    with pytest.raises(ValueError, match="no password"):
        ServerModel("m", "http://me:secret@127.0.0.1/v1")


def test_the_command(server, cli, tmp_path):
    table = Y[:40].assign(ad=[None, *TEXTS[1:40]], year=range(1960, 2000))
    table.to_csv(tmp_path / "houses.csv", index=False)
    given = ["ask", tmp_path / "houses.csv", "--text", "ad", "--text", "year", "-q", QUESTIONS[1]]
    given += ["--server", server.url, "--language-model", "m"]
    assert cli(*given, "--dry-run")[:2] == (0, "at most 40 calls of the language model\n")
    assert not server.seen
    given += ["--predict", "A garage.", "--save", tmp_path / "fit"]
    status, out, _ = cli(*given, "--json")
    reply, fit = json.loads(out), lt.load(tmp_path / "fit")
    assert (status, reply["n_calls"], fit.columns_) == (0, 40, list(Y))
    assert list(reply["predictions"]["A garage."].values()) == pytest.approx(
        (fit.offset_ + fit.effects_.iloc[0]).tolist()
    )
    prompts = [request["messages"][0]["content"] for *_, request in server.seen]
    assert any("Text: 1960\n" in prompt for prompt in prompts)
    assert "in 0 of at most 40 calls" in cli(*given)[1]
    status, _, error = cli(*given, "--text", "blurb")
    assert status == 2 and "no column 'blurb'" in error
