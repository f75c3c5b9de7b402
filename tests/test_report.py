"""The plots, and the report as a file and in a browser."""

import base64
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import unquote
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import latentry as lt
from benchmarks.harness import planted
from latentry.cli import main

NAMES = [
    "<b>x</b>",
    "$a_$",
    r"\$\frac$",
    "<script>document.title=1</script>",
    "満足度",
    "_f",
    "g",
    "h",
]


@pytest.fixture(scope="module")
def survey():
    return pd.DataFrame(planted(300, 8, 2, missing=0.03, seed=3), columns=NAMES)


@pytest.fixture(scope="module")
def fit(survey):
    return lt.FactorAnalysis(2, rotation="oblimin").fit(survey)


def words(svg):
    return {"".join(node.itertext()) for node in ElementTree.fromstring(svg).findall(".//{*}text")}


def drawn(figure, tmp_path):
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "plot.svg")
    return words((tmp_path / "plot.svg").read_bytes())


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_heat_map_and_biplot_show_the_fit_and_keep_names_as_text(fit, survey, tmp_path):
    figure = lt.plot.loadings(fit)
    assert np.allclose(figure.axes[0].images[0].get_array(), fit.standardized_loadings_)
    value, error = (
        fit.standardized_loadings_.iloc[0, 0],
        fit.loadings_se(standardized=True).iloc[0, 0],
    )
    interval = f"[{value - 1.96 * error:z.2f}, {value + 1.96 * error:z.2f}]"
    assert {*NAMES, interval} <= drawn(figure, tmp_path)
    assert np.allclose(
        lt.plot.biplot(fit, survey).axes[0].collections[0].get_offsets(), fit.transform(survey)
    )
    figure = lt.plot.biplot(fit, survey, color=["$b_$", "_c", "d"] * 100)
    assert {*NAMES[:3], "$b_$", "_c"} <= drawn(figure, tmp_path)


def test_curves_show_their_numbers_on_the_callers_axes(fit, survey):
    figure, (a, b, c, d) = plt.subplots(1, 4)
    complete = survey.dropna()
    assert lt.plot.scree(complete, ax=a) is figure
    assert np.allclose(a.lines[0].get_ydata(), np.linalg.eigvalsh(complete.corr())[::-1])
    lt.plot.history(fit, ax=b)
    assert np.allclose(b.lines[-1].get_ydata(), fit.history_["elbo"] - fit.log_likelihood_)
    chosen = lt.select(lt.PPCA(), complete)
    chosen.plot(ax=c)
    assert np.allclose(c.lines[0].get_ydata(), chosen.table["bic"] - chosen.table["bic"].min())
    pca = lt.PCA(3).fit(complete)
    lt.plot.scree(pca, ax=d)
    assert np.allclose([bar.get_height() for bar in d.patches], pca.explained_variance_ratio_)
    assert plt.get_fignums() == [figure.number]


def test_plots_name_what_is_wrong(fit, survey):
    with pytest.raises(ValueError, match="two of this fit's 2"):
        lt.plot.biplot(fit, survey, components=(1, 3))
    with pytest.raises(ValueError, match="not fitted"):
        lt.plot.loadings(lt.FactorAnalysis())
    with pytest.raises(TypeError, match="no ELBO history"):
        lt.plot.history(lt.PCA().fit(survey.dropna()))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def write_report(folder, table, *options):
    table.to_csv(folder / "survey.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        main(["report", str(folder / "survey.csv"), "-o", str(folder / "report.html"), *options])
    return stop.value.code


@pytest.fixture(scope="module")
def page(survey, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    table = survey.assign(**{"<i>flat</i>": 1.0, "<u>town</u>": "Leeds"})
    assert write_report(folder, table, "--rotation", "oblimin", "--engines", "none") == 0
    return folder / "report.html"


def test_the_report_is_whole_and_self_contained(page, fit):
    parsed = Page(page.read_text(encoding="utf-8"))
    assert all(link.startswith(("#", "data:image/svg+xml")) for link in parsed.links)
    assert not parsed.tags & {"script", "b", "i", "u", "link"}
    text = " ".join(parsed.text)
    for expected in [
        *NAMES,
        "are missing, in",
        "Not modelled: <u>town</u>",
        "K = 2 by BIC",
        f"RMSEA {fit.fit_statistics()['rmsea']:.3f}",
        "The cross-check passed",
        "'<i>flat</i>' is constant",
    ]:
        assert expected in text
    pictures = [words(base64.b64decode(link.split(",")[1])) for link in parsed.links if "," in link]
    assert len(pictures) == 5 and sum(set(NAMES) <= shown for shown in pictures) == 2
    assert not plt.get_fignums()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_renders_in_a_browser(page, tmp_path):
    """A second page holds the report in a frame, and writes down what the browser made of it."""
    shutil.copy(page, tmp_path)
    (tmp_path / "probe.html").write_text(
        """<iframe src="report.html" width="800"></iframe><pre></pre><script>onload = () => {
        const page = frames[0].document;
        document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify({
          title: page.title, text: page.body.innerText,
          widths: [...page.images].map(image => image.naturalWidth),
          markup: page.querySelectorAll("b, i, u, script").length,
          overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth}));
        }</script>"""
    )
    flags = "--headless --disable-gpu --disable-background-networking --dump-dom"
    flags += " --disable-component-update --allow-file-access-from-files"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"  # Chromium does not start as root otherwise
    command = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seen = json.loads(unquote(re.search("<pre>(.*?)</pre>", dom)[1]))
    assert (seen["title"], seen["markup"], seen["overflow"]) == ("survey.csv", 0, 0)
    assert len(seen["widths"]) == 5 and min(seen["widths"]) > 300
    assert all(name in seen["text"] for name in NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pca", "fastica", "kpca", "rpca", "subspace"])
def test_other_models_have_reports(model, survey, tmp_path, capsys):
    assert write_report(tmp_path, survey.dropna()[:120], "--model", model, "-k", "2", "--json") == 0
    reply = json.loads(capsys.readouterr().out)
    assert (reply["n_components"], reply["passed"]) == (2, None)
    assert reply["model"] in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_failed_report_leaves_the_old_one(survey, tmp_path, capsys):
    (tmp_path / "report.html").write_text("old")
    assert write_report(tmp_path, survey, "--rotation", "varymax") == 2
    assert "unknown rotation 'varymax'" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "old" and len(list(tmp_path.iterdir())) == 2
