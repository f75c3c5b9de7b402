"""Real language models, here and behind a real server. `make slow` downloads them first."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import latentry as lt
from benchmarks.listings import QUESTIONS, error_ratio, found, listings
from latentry.semantics import LocalModel, ServerModel, Templates
from latentry.semantics.prompts import read_answer, read_question

pytestmark = pytest.mark.slow
SMALL, BASE = "google/flan-t5-small", "google/flan-t5-base"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
Y, TEXTS, TRUTH = listings(100, seed=2)
PROMPTS = [Templates().fill("label", text=text, question=QUESTIONS[1]) for text in TEXTS[:6]]


def folder(name):
    """Where the model lies, so that no test can reach for the hub."""
    config = pytest.importorskip("huggingface_hub").try_to_load_from_cache(name, "config.json")
    assert isinstance(config, str), f"{name} is not downloaded; `make slow` does that"
    return str(Path(config).parent)


def test_real_labels_halve_the_error_of_the_mean(tmp_path):
    fit = lt.SemanticFeatures(QUESTIONS, folder(BASE), cache=tmp_path)
    fit.fit(Y[:60], texts=TEXTS[:60])
    assert error_ratio(fit.predict(TEXTS[60:]), Y[60:], Y[:60]) <= 0.5
    assert fit.fit(Y[:60], texts=TEXTS[:60]).n_calls_ == 0


def test_real_mining_finds_half_the_attributes():
    fit = lt.SemanticFeatures(None, folder(BASE), rounds=1, cache=False)
    assert len(found(fit.fit(Y[:80], texts=TEXTS[:80]).labels_, TRUTH[:80])) >= 2


@pytest.mark.parametrize("name", [SMALL, CHAT])
def test_a_padded_batch_gives_the_answers_of_a_plain_loop(name):
    library = pytest.importorskip("transformers")
    tokenizer = library.AutoTokenizer.from_pretrained(folder(name))
    kind = library.AutoModelForCausalLM if name == CHAT else library.AutoModelForSeq2SeqLM
    network, expected = kind.from_pretrained(folder(name), dtype="float32"), []
    for prompt in PROMPTS:
        turn = [{"role": "user", "content": prompt}]
        inputs = (
            tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            if name == CHAT
            else tokenizer(prompt, return_tensors="pt")
        )
        expected.append(tokenizer.decode(network.generate(**inputs, max_new_tokens=1)[0, -1]))
    model = LocalModel(folder(name), dtype="float32")
    assert model.answer(PROMPTS) == expected
    assert read_question(*model.write([Templates().fill("about", text=TEXTS[0], phrase="house")]))


def test_a_long_text_loses_its_middle_and_not_its_question():
    text = "It has a double garage. " + "The walls are white. " * 500
    prompt = Templates().fill("label", text=text, question=QUESTIONS[1])
    with pytest.warns(lt.DataWarning, match="lost its middle"):
        assert read_answer(*LocalModel(folder(SMALL), max_tokens=48).answer([prompt])) == 1


@pytest.fixture
def served(tmp_path):
    """The address of `transformers serve`."""
    pytest.importorskip("fastapi")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder(CHAT)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    }
    address, log = f"http://127.0.0.1:{port}", tmp_path / "server.log"
    with open(log, "w") as file:
        server = subprocess.Popen(command, env=os.environ | offline, stdout=file, stderr=file)
    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text()
            try:
                build_opener(ProxyHandler({})).open(f"{address}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.25)
        yield f"{address}/v1"
    finally:
        server.kill()
        server.wait()


def test_a_real_server_gives_the_answers_of_the_local_model(served, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    remote = ServerModel(folder(CHAT), served, api_key="unused", workers=2)
    with pytest.warns(lt.IdentificationWarning):  # of so few rows
        fits = [
            lt.SemanticFeatures(QUESTIONS[1], model, cache=tmp_path).fit(Y[:6], texts=TEXTS[:6])
            for model in (remote, LocalModel(folder(CHAT), dtype="float32"))
        ]
    assert fits[0].n_calls_ == fits[1].n_calls_ == 6
    assert fits[0].labels_.equals(fits[1].labels_) and fits[0].labels_.notna().any(axis=None)
