"""Plots and the HTML report."""

import json
import os
import shutil
import subprocess

import matplotlib.pyplot as plt
import pytest

import nlme_pymc as nl
from tests import studies

LEVELS = {"p": "<b>x</b>", "q": "$x$", "r": "<script>console.error(1)</script>"}


@pytest.fixture(scope="module")
def odd_fit():
    frame = studies.line_frame(n=40)
    model = studies.line_model().with_effects(a=nl.categorical("G"))
    return studies.fit(model, nl.Data(frame.assign(G=frame.G.map(LEVELS))))


def test_levels_are_drawn_as_typed(odd_fit):
    figure = nl.plot.against_covariates(odd_fit, ["G"])
    figure.canvas.draw()
    labels = [text for axis in figure.axes for text in axis.get_xticklabels()]
    drawn = [text._preprocess_math(text.get_text()) for text in labels]
    assert {(level, False) for level in LEVELS.values()} <= set(drawn)
    plt.close(figure)


@pytest.mark.parametrize("kind", ["search", "frem"])
def test_every_plot_of_a_report_is_drawn(kind, odd_fit, tmp_path):
    base, terms = studies.fit(studies.line_model(), odd_fit.data), [nl.linear("X"), nl.linear("Z")]
    result = getattr(nl, kind.replace("search", "cossac"))(base, terms, progressbar=False)
    page = nl.report(result, tmp_path / "report.html").read_text()
    assert page.count("<img") >= 5 and "No plot" not in page and odd_fit.data.digest in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_opens_in_a_browser_and_asks_for_nothing(odd_fit, tmp_path):
    page, log = nl.report(odd_fit, tmp_path / "report.html"), tmp_path / "network.json"
    command = ["chromium", "--headless", "--dump-dom", "--enable-logging=stderr"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", f"--log-net-log={log}"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    # Chromium refuses to sandbox itself as root.
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    run = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0 and ":CONSOLE" not in run.stderr
    assert "&lt;b&gt;x&lt;/b&gt;" in run.stdout and "$x$" in run.stdout
    assert "<b>x" not in run.stdout and "<script" not in run.stdout
    # The browser's own requests have no initiator; a page's have the page's origin.
    events = [event.get("params", {}) for event in json.loads(log.read_text())["events"]]
    assert not [e for e in events if e.get("initiator") in ("null", "file://")]
