"""The rival explanations, their verdicts, and the output for a paper."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import by_ml
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import jvtorch as jv
from jvtorch.analysis.robustness import refits, rivals
from jvtorch.analysis.robustness.editing import Variant
from jvtorch.analysis.robustness.verdicts import verdict
from jvtorch.analysis.variability import Effect
from jvtorch.cli.main import main
from jvtorch.data.reading import read_cohort
from jvtorch.fitting.preparing import prepare
from jvtorch.formulas.composite import specify

MODEL = jv.JointModel("id", "y ~ t", random="t", time="t", outcome="w ~ b0 + b1 + log_variance")


def bent(size=1200):
    """The outcome follows a bend in the trend, and the variance has no effect."""
    random = np.random.default_rng(0)
    t, bend = np.arange(6), random.gamma(2, 0.5, size)
    y = random.normal(size=(size, 1)) + random.normal(0, 0.2, (size, 1)) * t - 0.2 * bend[:, None] * (t - 2.5) ** 2
    y += np.exp(random.normal(-0.25, 0.3, (size, 1))) * random.normal(size=y.shape)
    w = random.random(size) < 1 / (1 + np.exp(2.5 - 1.5 * bend))
    return pd.DataFrame({"id": np.arange(size).repeat(6), "t": np.tile(t, size), "y": y.ravel(), "w": w.repeat(6)})


@pytest.fixture
def only(monkeypatch):
    return lambda *names: monkeypatch.setattr(rivals, "RIVALS", {name: rivals.RIVALS[name] for name in names})


@pytest.mark.parametrize(
    ("estimate", "sd", "expected"),
    [
        (0.95, 0.22, "holds"),
        (0.9, 0.9, "less certain"),
        (0.2, 0.9, "less certain"),
        (0.1, 0.25, "removes it"),
        (-0.8, 0.25, "removes it"),
        (2, 0.3, "holds"),
    ],
)
def test_a_wider_interval_alone_removes_nothing(estimate, sd, expected):
    original, rival = (
        Effect(0, 0, "sd", "", at, at - 1.96 * se, at + 1.96 * se, (2, 1), {}) for at, se in ((1, 0.2), (estimate, sd))
    )
    assert verdict(original, rival) == expected


def test_only_subjects_who_bend_get_a_bend_of_their_own(paper):
    for visits, do_bend in ((bent(300), True), (paper, False)):
        fit = by_ml(MODEL, visits)
        start = rivals.Variant(fit.model.specification.arguments(), visits, None)
        found = rivals.flexible_trend(start, rivals.Suspect(fit.result, fit.cohort, 0)).arguments
        assert "** 2" in found["marker"]
        assert ("** 2" in found["random"], "b2" in found["outcome"]) == (do_bend, do_bend)


def test_a_bent_trend_is_found_out_in_parallel_and_the_call_resumes(only, tmp_path, monkeypatch):
    only("a more flexible trend", "serial correlation")
    fit = by_ml(MODEL, bent())
    found = fit.robustness(workers=2, checkpoint=tmp_path, progress=False, compile=False)
    assert not found.holds
    assert found.table["verdict"].tolist() == ["original", "removes it", "less certain"]
    assert "It is removed by a more flexible trend" in found.paragraph()
    monkeypatch.setattr(refits, "refit", None)
    pd.testing.assert_frame_equal(
        fit.robustness(workers=1, checkpoint=tmp_path, progress=False, compile=False).table, found.table
    )


def test_a_real_effect_holds_unless_a_refit_fails(paper_fit, only, monkeypatch):
    only("wider priors")
    found = paper_fit.robustness(progress=False)
    assert found.holds
    assert found.table["97.5%"].is_monotonic_increasing
    monkeypatch.setattr(rivals, "RIVALS", {"a mistake": lambda variant, _: variant.changed(random="nothing")})
    found = paper_fit.robustness(progress=False)
    assert not found.holds
    assert found.table.loc["a mistake", "verdict"] == "failed"
    assert "Unknown column 'nothing'" in found.paragraph()
    assert found.plot().axes


def test_the_command_adds_it_to_the_report(only, paper, tmp_path):
    only("wider priors")
    paper.query("id < 400").to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "a.toml").write_text(
        '[data]\npath="a.csv"\n[model]\nsubject="id"\nmarker="y ~ t"\noutcome="w ~ b0 + sd"'
    )
    assert (
        main(
            [
                "fit",
                str(tmp_path / "a.toml"),
                "--out",
                str(tmp_path),
                "--method",
                "svi",
                "--seed",
                "1",
                "--robustness",
                "--quiet",
            ]
        )
        == 0
    )
    assert "Is the effect real?" in (tmp_path / "report.html").read_text()


def leaving(visits):
    return visits[visits["t"] <= 2 + visits["id"] % 7]


CASES = {
    "ceiling and dropout": (
        MODEL.replace(
            outcome="w ~ level + rcs(variance, knots=[0.2, 0.5, 1]) + z",
            residual="ar1",
            random="1",
            effect_covariates="0",
        ),
        lambda: leaving(jv.examples.cohort("limits", 150)),
        {"a floor or ceiling", "dropout that depends on the effects", "a variance tied to level and covariates"},
    ),
    "survival": (
        MODEL.replace(outcome="Surv(end, w) ~ b0 + sd"),
        lambda: jv.examples.cohort("survival", 150),
        {"the current value in the hazard", "every coefficient in the outcome"},
    ),
    "ratings, nominal": (
        MODEL.replace(outcome="w ~ b1 + sd", family="nominal"),
        lambda: leaving(jv.examples.cohort("nominal", 150)).assign(y=lambda rows: rows["y"].round().clip(2, 6)),
        {"a learned transform", "a curve in the level", "dropout that depends on the effects"},
    ),
    "several": (
        jv.examples.PBC_MODEL,
        lambda: jv.examples.pbc_like(80),
        {"a curve in the level", "a more flexible trend", "heavy tails"},
    ),
}


@pytest.mark.filterwarnings("ignore::jvtorch.DataWarning")
@pytest.mark.parametrize("name", CASES)
def test_each_rival_that_applies_is_a_model_that_can_be_fitted(name):
    model, make, expected = CASES[name]
    encoding, cohort = read_cohort(model.specification, visits := make(), None)
    result = SimpleNamespace(blueprint=prepare(encoding, cohort)[0], maximum=None)
    variants = rivals.rival_variants(result, cohort, Variant(model.specification.arguments(), visits, None))
    assert expected <= set(variants)
    for arguments, *frames, _ in variants.values():
        assert prepare(*read_cohort(specify(**arguments), *frames))[0].prior().blocks


def test_a_wrong_model_does_not_look_finished_even_when_saved(paper, paper_fit, tmp_path):
    assert "FAILED" not in str(paper_fit)
    fit = by_ml(MODEL, paper.assign(y=np.exp(0.4 * paper["y"])))
    fit.save(tmp_path / "fit.jvt")
    fit.report(tmp_path / "report.html")
    for text in (str(fit), str(jv.load(tmp_path / "fit.jvt")), (tmp_path / "report.html").read_text().split("<h2>")[0]):
        assert re.search(r"FAILED CHECKS.*skew.*Try\s+transform=", text, re.DOTALL)


def test_the_opening_sentence_has_the_contrast_in_the_users_units(paper_fit, tmp_path):
    means = paper_fit.summary()["mean"]
    sds = np.exp(
        (means["log_variance[Intercept]"] + np.array([1.2816, -1.2816]) * means["random_sd[log_variance]"]) / 2
    )
    ratio = paper_fit.contrast({"sd": tuple(sds)})["ratio"].iloc[0]
    paper_fit.report(tmp_path / "a.html", labels={"y": "SBP (mmHg)", "w": "stroke"})
    pattern = r"How much SBP fluctuates predicts stroke.*?SD ([\d.]+) against ([\d.]+) mmHg"
    pattern += r".*?odds ratio of stroke is ([\d.]+)"
    found = re.search(pattern, (tmp_path / "a.html").read_text())
    np.testing.assert_allclose([float(each) for each in found.groups()], [*sds, ratio], rtol=0.02)
    assert re.search(
        r"logistic regression.*Hamiltonian.*jvtorch 0.*Pyro 1.*Statistics in Medicine", paper_fit.methods(), re.DOTALL
    )


@pytest.fixture(scope="module")
def interacting(paper):
    visits = paper.assign(sex=np.where(paper["id"] % 2, "male", "female"), y=np.exp(paper["y"]))
    return by_ml(MODEL.replace(marker="log(y) ~ t", outcome="w ~ level + log_variance * sex"), visits), visits


def test_subgroups_have_their_own_effects_and_the_plain_table_says_whose_it_is(interacting):
    fit = interacting[0]
    table, means = fit.effects(by="sex").loc["log_variance"], fit.summary()["mean"]
    slopes = means["outcome[log_variance]"] + np.array([0, means["outcome[log_variance:sex[T.male]]"]])
    np.testing.assert_allclose(
        np.log(table["ratio"]), slopes * (table["value"] - table["against"]).astype(float), atol=0.01
    )
    assert list(table.index) == ["female", "male"]
    assert fit.effects().loc["log_variance", "at"] == "sex = female"
    assert "at sex = female" in " ".join(str(fit).split())
    with pytest.raises(jv.InputError, match="same effects"):
        fit.effects(by="level")


def test_table_one_goes_by_cause_and_counts_each_subject_once():
    visits = jv.examples.pbc_like(120)
    table, people = jv.examples.PBC_MODEL.describe(visits, by="outcome"), visits.groupby("id").mean().groupby("status")
    assert list(table.columns) == ["censored", "death", "transplant", "all"]
    np.testing.assert_allclose(table.loc[("subjects", "n")].iloc[:3], people.size()[[0, 2, 1]])
    np.testing.assert_allclose(table.loc[("albumin", "mean")].iloc[:3], people["albumin"].mean()[[0, 2, 1]])
    assert "status" not in table.index.get_level_values(0)


def test_tables_print_whole_at_100_columns(interacting, paper_fit):
    fit, visits = interacting
    for shown in (
        fit,
        paper_fit,
        paper_fit.summary(),
        fit.effects(),
        fit.check(),
        fit.comparators(),
        fit.model.describe(visits),
        fit.model,
    ):
        assert "..." not in repr(shown).replace("u1, ...", "")
        assert max(map(len, repr(shown).splitlines())) <= 100


def test_labels_reach_transforms_and_no_text_is_clipped(interacting):
    fit, visits = interacting
    labels = {
        "y": "High-sensitivity C-reactive protein in serum (mg/L)",
        "w": "admission for heart failure",
        "sex": "Sex",
    }
    figures = [
        each(fit, labels=labels) for each in (jv.plots.forest, jv.plots.effects, jv.plots.checks, jv.plots.fitted)
    ]
    for figure in [*figures, jv.plots.spaghetti(fit.model, visits, labels=labels)]:
        FigureCanvasAgg(figure).draw()
        assert figure.bbox_inches.padded(0.02).contains(*figure.get_tightbbox().min)
        assert figure.bbox_inches.padded(0.02).contains(*figure.get_tightbbox().max)
    words = " ".join(" ".join(each.get_text() for each in figures[0].findobj(Text)).split())
    assert "log(High-sensitivity" in words
    assert "at Sex = female" in words
    assert re.search(r"\d \([\d.]+ to [\d.]+\)", words)


def test_a_rating_scale_gets_bars():
    visits = jv.examples.cohort("ratings", 150)
    fit = by_ml(MODEL.replace(outcome=None), visits)
    heights = [bar.get_height() for bar in jv.plots.checks(fit).axes[0].patches]
    np.testing.assert_allclose(heights, visits["y"].value_counts(normalize=True).sort_index())
