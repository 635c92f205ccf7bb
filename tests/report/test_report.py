import base64
import io
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import MODEL, by_ml, encode, quick
from matplotlib.figure import Figure

import jvtorch as jv
from jvtorch.report import page
from jvtorch.values.disclosure import round_quantiles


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
    html = (tmp_path / "report.html").read_text()
    images = re.findall(r'src="data:image/png;base64,([^"]+)"', html)
    text = re.sub(r'src="data:[^"]+"', "", html)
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


@pytest.fixture
def shown(monkeypatch):
    """A fit's page as text, and its figures by their descriptions."""

    def render(fit, individuals=False):
        figures = {}
        monkeypatch.setattr(page, "_image", lambda figure, name: figures.update({name: figure}) or "")
        return page.render(fit, individuals, None, None), figures

    return render


def cells(text, variable):
    """A variable's first row in the table of visits."""
    text = text[text.index("The visits of") :]
    return re.findall("<td>(.*)</td>", re.search(rf">{variable}</th>.*?</tr>", text, re.DOTALL)[0])


SIMPLE = jv.JointModel("id", "y ~ t", random_variance=False, outcome="w ~ b0 + age", time="t")


def test_the_report_shows_no_value_of_one_subject(small, shown):
    visits = small.assign(
        site=np.where(small["id"] == 3, "Rockall", np.where(small["id"] < 20, "north", "east")),
        dose=np.where(small["id"] == 4, 37.25, 0),
        age=small["age"].mask(small["id"] > 57, 104.5),
    )
    visits = pd.concat([visits, visits.tail(1).assign(t=7.31)])
    model = SIMPLE.replace(marker="y ~ t + site", outcome="w ~ b0 + age + dose + site", reference={"site": "east"})
    with pytest.warns(jv.ConvergenceWarning):
        fit = by_ml(model, visits)
    (text, figures), everything = shown(fit), shown(fit, True)[0]
    for secret in ("Rockall", "7.31", "outcome[dose]"):
        assert secret in everything
        assert secret not in text
        assert not any(
            secret in str(axis.get_xticklabels() + axis.get_yticklabels())
            for each in figures.values()
            for axis in each.axes
        )
    assert "mean[site[T.north]]" in text
    assert "including 5 of the model" in text
    assert cells(text, "y")[-1] == ""  # the total less the waves would be the visit at 7.31
    assert "% north" not in text  # with it, the shares would fall short of 100 by one subject's
    assert figures["Effect curves"].axes[-1].get_xlim()[1] <= 82
    bars = figures["Histograms of the subjects' effects"].axes[0].patches[0].get_data().values
    assert bars[bars > 0].min() >= 5
    centres, density = figures["Predictive checks"].axes[0].lines[-1].get_data()
    assert np.nanmin(density) * (centres[1] - centres[0]) * len(visits) > 4.99
    assert fit.result.blueprint.encoding.typical_times == [0, 1, 2, 3, 4]


def test_the_report_withholds_a_rare_reference_level_and_a_cell_that_one_subject_fills(small, shown):
    visits = small[(small["t"] < 4) | (small["id"] < 8)].assign(site=lambda d: np.where(d["id"] < 2, "a", "b"))
    visits["age"] = visits["age"].mask(visits["id"] < 7)
    text = shown(by_ml(SIMPLE.replace(marker="y ~ t + site"), visits))[0]
    assert [cell == "" for cell in cells(text, "age")] == [False] * 4 + [True, False]
    assert re.findall(r"<th>(mean\[.*)</th>", text) == ["mean[t]"]


def test_the_report_withholds_a_rare_time_of_unstructured_residuals(small, shown):
    visits = small[(small["t"] < 3) | ((small["t"] == 3) & (small["id"] < 4))].replace({"t": {3: 7.31}})
    with warnings.catch_warnings(action="ignore"):  # four subjects may leave their correlations undetermined
        text = shown(by_ml(SIMPLE.replace(random="0", outcome=None, residual="unstructured"), visits))[0]
    assert "7.31" not in text
    assert "residual_corr[0,2]" in text


def test_stored_quantiles_are_no_subjects_own_value(small):
    random = np.random.default_rng(0)
    for size in (7, 11, 41, 1001):
        values = random.lognormal(size=size)
        low, middle, high = found = round_quantiles(values, [0.025, 0.5, 0.975])
        assert not np.isin(found, values).any()
        assert size < 10 or min((values <= low).sum(), (values >= high).sum()) >= 5
    np.testing.assert_allclose([low, middle, high], np.quantile(values, [0.025, 0.5, 0.975]), atol=0.1)
    visits = small.assign(t=small["t"] + random.random(300), age=small["age"] + small["id"] / 61).iloc[:201]
    encoding = encode(SIMPLE, visits)[0]
    assert not np.isin(encoding.typical_times, visits["t"]).any()
    assert not np.isin([encoding.typical["age"][end] for end in ("low", "high")], visits["age"]).any()


def test_nothing_is_drawn_or_reported_in_an_invented_order(small, shown):
    model = SIMPLE.replace(marker="y ~ 1", time=None)
    text, figures = shown(by_ml(model, small), True)
    assert "Patterns of missing visits" not in figures
    for name in ("Some subjects' markers", "Observed and fitted markers"):
        assert all(np.ptp(line.get_xdata()) == 0 for axis in figures[name].axes for line in axis.lines)
    for part in ("Nothing is shown by wave", "ARV is left out", "not checked"):
        assert part in text
    with pytest.raises(jv.InputError, match="no order"):
        jv.plots.missingness(model, small)
    twice = small.assign(t=small["t"] // 2).query("id == 0")
    line = jv.plots.spaghetti(SIMPLE.replace(outcome=None), twice).axes[0].lines[1]
    np.testing.assert_allclose(line.get_ydata(), twice.groupby("t")["y"].mean())
