"""A wheel, an sdist and a Git URL each install away from the checkout, and run the demo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_demo(kind, tmp_path):
    pytest.importorskip("hatchling")
    if kind != "git":
        python("-m", "hatchling", "build", "-t", kind, "-d", tmp_path, cwd=ROOT)
        (source,) = tmp_path.iterdir()
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a Git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "latentry"}
    for name in "py.typed", "__init__.pyi", "analysis/report.html":
        assert (site / "latentry" / name).exists()
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import latentry; print(latentry.__file__)", **away).startswith(str(site))
    assert json.loads(python(site / "bin" / "latentry", "demo", "--json", **away))["passed"]
