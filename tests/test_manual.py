"""Every example that a user can read runs: in the docs, the docstrings and the notebooks."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def by_name(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@pytest.mark.slow
@by_name([page for page in PAGES if EXAMPLE.search(page.read_text())])
def test_page_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in EXAMPLE.findall(path.read_text()):
        exec(compile(example, path.name, "exec"), names)
    assert len(names) > 2


@by_name(PAGES)
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", path.read_text())
    assert [link for link in links if not (path.parent / link).exists()] == []


@pytest.mark.slow
@by_name([path for path in sorted(ROOT.glob("latentry/**/*.py")) if ">>> " in path.read_text()])
def test_docstrings_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    assert (
        doctest.testmod(import_module(name), optionflags=doctest.NORMALIZE_WHITESPACE).failed == 0
    )


@pytest.mark.slow
@by_name(sorted(ROOT.glob("notebooks/*.ipynb")))
def test_notebook_runs_and_shows_its_plots(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert "image/png" in nbformat.writes(notebook)
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert "image/png" in nbformat.writes(notebook)
