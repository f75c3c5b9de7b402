# `make demo` and `make test` set up a virtual environment first, if there is none.
PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# Tests run in parallel processes, so each keeps to one thread.
PYTEST := OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4

LANGUAGE_MODELS := google/flan-t5-small google/flan-t5-base HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test slow arviz1 lint docs bench

demo: $(VENV)/.installed
	$(BIN)/latentry demo

test: $(VENV)/.installed-dev
	$(PYTEST)

slow: $(VENV)/.installed-dev
	for model in $(LANGUAGE_MODELS); do \
	  $(BIN)/hf download --quiet $$model --include '*.json' --include '*.txt' --include model.safetensors || exit; \
	done
	$(PYTEST) -m slow

# ArviZ 1.x needs Python 3.12. The export needs no torch, which is a very large download.
arviz1:
	$(PYTHON312) -m venv $(VENV)-312
	$(VENV)-312/bin/python -m pip install -q --no-deps .
	$(PYTHON312) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
	  | grep -v -e ^torch -e ^pyro \
	  | $(VENV)-312/bin/python -m pip install -q --no-warn-conflicts -r /dev/stdin hypothesis pytest
	$(VENV)-312/bin/python -m pytest -q tests/test_arviz.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build -q -W --keep-going docs site

bench: $(VENV)/.installed-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q torch==2.13.0
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
