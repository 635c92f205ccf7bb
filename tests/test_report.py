import base64
import io
import re

import numpy as np
import pandas as pd
from helpers import MODEL, quick
from matplotlib.figure import Figure

import jvtorch as jv


def words(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return " ".join(
        " ".join([axis.get_xlabel(), axis.get_ylabel(), axis.get_title("left")]) for axis in figure.axes
    ).replace("\n", " ")


def test_every_plot_is_labelled_in_the_users_terms(paper, paper_fit):
    model, labels = paper_fit.model, {"y": "recall ($x^$)", "t": "years"}
    figures = {
        "w = 1: 10 subjects": jv.plots.spaghetti(model, paper, labels=labels),
        "measured": jv.plots.missingness(model, paper.sample(frac=0.9, random_state=0), labels=labels),
        "per unit of years": jv.plots.subject_effects(paper_fit, labels=labels),
        "id 3, w =": jv.plots.fitted(paper_fit, [3, 4], labels=labels),
        "log odds ratio w = 1": jv.plots.effects(paper_fit, labels=labels),
        "decile of the prediction": jv.plots.checks(paper_fit, labels=labels),
        "against the prior": jv.plots.prior_check(model, paper.head(200), labels=labels),
    }
    for phrase, figure in figures.items():
        assert isinstance(figure, Figure)
        assert phrase in words(figure)
        assert "recall" in words(figure)
    assert "odds ratio of w = 1" in words(jv.plots.forest(paper_fit))
    assert "outcome[variance]" in words(jv.plots.traces(paper_fit))
    assert "risk of w = 1" in words(jv.plots.risk_history(paper_fit, paper.head(10)))
    assert "predicted risk" in words(
        jv.plots.calibration(pd.DataFrame({"risk": np.linspace(0, 1, 40), "outcome": [0, 1] * 20}))
    )
    drawn = jv.plots.effects(paper_fit, ["variance"]).axes[0].lines[1].get_ydata()
    np.testing.assert_array_equal(drawn, paper_fit.effect_curve("variance")["log_odds"])


def test_the_report_is_self_contained_and_text_stays_text(small, hurried, tmp_path):
    tag = "<script>alert(1)</script>$x^$"
    visits = small.assign(sex=small["sex"].replace("male", tag), id=small["id"].map("patient-{}".format)).rename(
        columns={"w": "<b>w"}
    )
    visits = pd.concat([visits, visits.tail(1).assign(t=5, y=777)])  # a wave that one subject alone attended
    fit = quick(MODEL.replace(outcome="`<b>w` ~ level + rcs(variance) + sex + age"), visits)
    fit.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    images = re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    text = re.sub(r'src="data:[^"]+"', "", page)
    assert [base64.b64decode(image)[:4] for image in images] == [b"\x89PNG"] * 5
    assert not re.search("<script|<b>|src=|href=|patient-|>777<", text)
    for part in (
        "&lt;script&gt;",
        "NOT CONVERGED",
        "Priors",
        "301 visits",
        "Traces",
        "serial correlation",
        "empirical Bayes",
    ):
        assert part in text

    fit.report(tmp_path / "report.html", individuals=True)
    assert (tmp_path / "report.html").read_text().count("<img") == 7
    fit.save(tmp_path / "fit.jvt")
    jv.load(tmp_path / "fit.jvt").report(tmp_path / "report.html")
    assert "The checks need the data" in (tmp_path / "report.html").read_text()
