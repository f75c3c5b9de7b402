# `make demo` and `make test` set up a virtual environment first, if there is none.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# Tests run in parallel processes, so each keeps to one thread.
PYTEST := OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4

LANGUAGE_MODELS := google/flan-t5-small google/flan-t5-base HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test slow lint docs bench

demo: $(VENV)/.installed
	$(BIN)/latentry demo

test: $(VENV)/.installed-dev
	$(PYTEST)

slow: $(VENV)/.installed-dev
	for model in $(LANGUAGE_MODELS); do \
	  $(BIN)/hf download --quiet $$model --include '*.json' --include '*.txt' --include model.safetensors || exit; \
	done
	$(PYTEST) -m slow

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
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
