import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from helpers import MODEL, encode, quick
from scipy import special, stats

import jvtorch as jv
from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.simulation.simulator import Simulator, seeded
from jvtorch.analysis.simulation.values import at_values
from jvtorch.integrals import collapsed

PAPER, VALUES = jv.examples.PAPER_MODEL, jv.examples.PAPER_VALUES


def test_subject_intervals_cover_the_true_effects(paper, paper_fit):
    encoding, cohort = encode(PAPER, paper)
    blueprint, population = at_values(encoding, cohort, paper_fit.summary()["mean"].to_dict())
    with seeded(0) as random:
        cohort, truth = Simulator(blueprint, cohort, random).draw(population)
    table = Analysed(paper_fit.result, cohort).subject_effects()
    true = {"b0": truth[:, 0], "b1": truth[:, 1], "level": truth[:, 0] + 2 * truth[:, 1], "variance": truth[:, 2].exp()}
    for name, values in true.items():
        assert pd.Series(values.numpy()).between(
            table[f"{name}_lower"], table[f"{name}_upper"]
        ).mean() == pytest.approx(0.95, abs=0.022)
        assert np.polyfit(table[name], values, 1)[0] == pytest.approx(1, abs=0.15)


def test_fitted_curves(paper, paper_fit):
    table, own, mean = paper_fit.fitted().loc[7], paper_fit.subject_effects().loc[7], paper_fit.summary()["mean"]
    np.testing.assert_allclose(table["observed"], paper.query("id == 7")["y"])
    np.testing.assert_allclose(table["subject_fit"], own["b0"] + own["b1"] * table["t"])
    np.testing.assert_allclose(table["population_fit"], mean["mean[Intercept]"] + mean["mean[t]"] * table["t"])


def prior_sample(fit, size=400_000):
    """New subjects' (b0, b1, variance) and risks, by plain NumPy from the named draws."""
    random = np.random.default_rng(0)
    draws = fit.draws.sample(size, replace=True, random_state=0)
    first, second, third = random.normal(size=(3, size))
    rho = draws["random_corr[b0,b1]"]
    b0 = draws["mean[Intercept]"] + draws["random_sd[b0]"] * first
    b1 = draws["mean[t]"] + draws["random_sd[b1]"] * (rho * first + np.sqrt(1 - rho**2) * second)
    variance = np.exp(draws["log_variance[Intercept]"] + draws["random_sd[log_variance]"] * third)
    linear = (
        draws["outcome[Intercept]"]
        + draws["outcome[b0]"] * b0
        + draws["outcome[b1]"] * b1
        + draws["outcome[variance]"] * variance
    )
    return b0.to_numpy(), b1.to_numpy(), variance.to_numpy(), special.expit(linear.to_numpy())


def test_risks_and_forecasts_equal_importance_sampling(paper_fit):
    patient = pd.DataFrame({"id": "new", "t": [0, 1, 3], "y": [5.5, 3.0, 5.2]})
    found = paper_fit.predict(patient, times=[-1, 1, 6]).loc["new"]
    b0, b1, variance, risk = prior_sample(paper_fit)
    for time, row in found.iterrows():
        weights = np.ones(len(risk))
        for t, y in patient.query("t <= @time")[["t", "y"]].to_numpy():
            weights *= stats.norm.pdf(y, b0 + b1 * t, variance**0.5)
        assert row["risk"] == pytest.approx(np.average(risk, weights=weights), abs=0.006)
        assert row["marker"] == pytest.approx(np.average(b0 + b1 * time, weights=weights), abs=0.03)
        for end, share in (("marker_lower", 0.025), ("marker_upper", 0.975)):
            assert np.average(
                stats.norm.cdf(row[end], b0 + b1 * time, variance**0.5), weights=weights
            ) == pytest.approx(share, abs=0.012)
    assert found["risk"].iloc[-1] == pytest.approx(paper_fit.predict(patient)["risk"].item(), abs=1e-12)
    assert (found["2.5%"] < found["risk"]).all() and (found["risk"] < found["97.5%"]).all()


def test_one_patient_equals_its_row_in_a_batch_and_outcomes_are_never_read(small, hurried):
    small["site"] = small["id"].mod(3).map({0: "01", 1: "02", 2: "x"})
    small["weight"] = 70 + np.sin(np.arange(300))
    fit = quick(MODEL.replace(outcome="w ~ level + variance + C(site) + scale(age) + last(weight)", time="t"), small)
    patient = small[small["id"] == 7].drop(columns="w")
    for times in (None, [1, 9], "visits"):
        pd.testing.assert_frame_equal(
            fit.predict(patient, times=times), fit.predict(small.assign(w="?"), times=times).loc[[7]], atol=1e-10
        )
    history = fit.predict(patient, times="visits")["risk"]
    np.testing.assert_allclose(history, [fit.predict(patient.head(seen))["risk"].item() for seen in range(1, 6)])
    with pytest.raises(jv.InputError, match=r"'site' has the level 'y' \(subject 7\), which the fit never saw"):
        fit.predict(patient.assign(site="y"))


def test_a_subject_without_visits_gets_the_populations_risk(paper, paper_fit):
    found = paper_fit.predict(paper.head(0), pd.DataFrame({"id": [5]}))
    assert found["risk"].item() == pytest.approx(prior_sample(paper_fit)[3].mean(), abs=0.004)


def test_a_forecast_never_guesses_a_changing_covariate(small, hurried):
    small["decade"] = small["t"] / 10
    fit = quick(jv.JointModel("id", "y ~ decade", outcome="w ~ level", time="t", until="age"), small)
    patient = small.query("id == 3").drop(columns="age")
    assert "marker" not in fit.predict(patient, times=[9])
    forecasts = fit.predict(patient, times=pd.DataFrame({"id": 3, "t": [9, 19], "decade": [0.9, 1.9]}))["marker"]
    assert forecasts.diff().iloc[1] == pytest.approx(fit.summary().loc["mean[decade]", "mean"], abs=0.15)


def test_dates_as_time_in_prediction(small, hurried):
    dated = small.assign(t=pd.Timestamp("2020-01-01") + pd.to_timedelta(small["t"] * 365, unit="D"))
    fit = quick(MODEL.replace(time="t", until="2023-06-01"), dated)
    found = fit.predict(dated.query("id == 3"), times=["2021-06-01", "2030-01-01"])
    assert found.index.tolist() == [(3, pd.Timestamp("2021-06-01")), (3, pd.Timestamp("2030-01-01"))]
    assert found["visits"].tolist() == [2, 4]
    assert "in days since 1970" in repr(fit)
    with pytest.raises(jv.InputError, match="dates"):
        quick(MODEL, dated).predict(small)


def test_contrasts_equal_arithmetic_on_the_draws(small, hurried):
    fit = quick(
        MODEL.replace(
            outcome="w ~ level + b1 + rcs(variance, knots=[0.5, 1, 2]) + variance:I(sex == 'male') + age + sex"
        ),
        small,
    )
    draws = fit.draws.rename(columns=lambda name: name.removeprefix("outcome[").removesuffix("]"))

    def spline(x):
        return max(x - 0.5, 0) ** 3 - 1.5 * max(x - 1, 0) ** 3 + 0.5 * max(x - 2, 0) ** 3

    women = 2 * draws["variance"] + (spline(2.5) - spline(0.5)) * draws["variance'"]
    expected = [
        ({"variance": (2.5, 0.5)}, None, women),
        ({"sd": (2.5**0.5, 0.5**0.5)}, {"sex": "male"}, women + 2 * draws["variance:I(sex == 'male')"]),
        ({"b1": (0.3, 0.1)}, None, 0.2 * draws["b1"]),
        ({"level": (5, 4), "age": (60, 70)}, None, draws["level"] - 10 * draws["age"]),
        ({"sex": ("male", "female")}, {"variance": 3}, draws["sex[T.male]"] + 3 * draws["variance:I(sex == 'male')"]),
    ]
    for values, at, log_odds in expected:
        np.testing.assert_allclose(
            fit.contrast(values, at).iloc[0, :3].astype(float), np.exp(log_odds.quantile([0.5, 0.025, 0.975]))
        )
    for values, message in [
        ({"b0": (1, 0)}, "Unknown predictor"),
        ({"variance": (1, -1)}, "positive"),
        ({"sex": ("m", "male")}, "never saw"),
        ({"age": 3}, "two values"),
    ]:
        with pytest.raises(jv.InputError, match=message):
            fit.contrast(values)
    assert list(fit.effects().index) == ["level", "b1", "variance", "age", "sex[male]"]


def test_effects_state_their_unit(paper_fit):
    row, (_, _, variance, _) = paper_fit.effects().loc["variance"], prior_sample(paper_fit)
    assert (row["against"], row["value"] - row["against"]) == pytest.approx((variance.mean(), variance.std()), rel=0.02)
    assert np.log(row["ratio"]) == pytest.approx(
        paper_fit.draws["outcome[variance]"].median() * (row["value"] - row["against"])
    )
    assert row["scale"] == "odds ratio"
    assert "SD of variance" in row["per"]
    curve = paper_fit.effect_curve("variance")
    np.testing.assert_allclose(
        curve["log_odds"], paper_fit.draws["outcome[variance]"].median() * (curve.index - row["against"]), atol=1e-9
    )


def test_checks_pass_on_a_true_model(paper_fit):
    table, p_values = paper_fit.check(), paper_fit.check("subjects")["p_value"]
    assert len(table) == 21
    assert table["passed"].all()
    assert table.loc["events in all", "observed"] == paper_fit.result.data.classes[1]
    assert p_values.mean() == pytest.approx(0.5, abs=0.02)
    densities = paper_fit.check("marker")
    np.testing.assert_allclose(densities.sum() * np.diff(densities.index)[0], 1, atol=0.01)


def with_errors(paper, errors):
    random = np.random.default_rng(1)
    level, slope, sd = (
        random.normal(4, 0.8, 1000),
        random.normal(-0.1, 0.35, 1000),
        np.exp(random.normal(-0.2, 0.27, 1000)),
    )
    return paper.assign(y=(level[:, None] + slope[:, None] * np.arange(5) + sd[:, None] * errors(random)).ravel())


FAULTS = {
    "skew within subjects": lambda d: with_errors(d, lambda random: (random.gamma(3, size=(1000, 5)) - 3) / 3**0.5),
    "floor: length of the lower tail": lambda d: d.assign(y=d["y"].clip(lower=d["y"].quantile(0.05))),
    "ceiling: length of the upper tail": lambda d: d.assign(y=d["y"].clip(upper=d["y"].quantile(0.95))),
    "serial correlation": lambda d: with_errors(
        d,
        lambda random: random.multivariate_normal(
            np.zeros(5), 0.4 ** np.abs(np.subtract.outer(range(5), range(5))), 1000
        ),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_checks_catch_a_planted_fault(fault, paper):
    fit = quick(PAPER, FAULTS[fault](paper), method="svi", compile=True, draws=500)
    assert not fit.check().loc[fault, "passed"]


def test_rounding_alone_fails_no_check(paper):
    assert (
        quick(PAPER, paper.assign(y=(2 * paper["y"]).round()), method="svi", compile=True, draws=500)
        .check()["passed"]
        .all()
    )


def test_prior_checks_catch_a_prior_in_the_wrong_units(small):
    assert MODEL.check_priors(small)["passed"].all()
    wrong = MODEL.replace(priors={"mean": "normal(0, 1)"}).check_priors(small.assign(y=small["y"] + 120))
    assert not wrong.loc["marker mean", "passed"]


def test_loo_equals_refitting_without_the_subject(paper):
    few = paper[paper["id"] < 40]
    priors = {
        "mean": "normal(0, 5)",
        "log_variance": "normal(0, 2)",
        "random_sd": "half_normal(1)",
        "outcome": "normal(0, 2)",
    }
    model = PAPER.replace(priors=priors)  # the defaults would themselves move with the subject left out
    pointwise = quick(model, few, compile=True, draws=500).loo(pointwise=True)
    subject = pointwise["p_loo"].where(pointwise["pareto_k"] < 0.5).idxmax()
    rest = quick(model, few[few["id"] != subject], compile=True, draws=500)
    b0, b1, variance, risk = prior_sample(rest, 2_000_000)
    own = few[few["id"] == subject]
    marker = np.prod([stats.norm.pdf(y, b0 + b1 * t, variance**0.5) for t, y in own[["t", "y"]].to_numpy()], axis=0)
    joint = np.mean(marker * (risk if own["w"].iloc[0] else 1 - risk))
    assert pointwise.loc[subject, "p_loo"] > 0.25
    assert pointwise.loc[subject, "elpd"] == pytest.approx(np.log(joint), abs=0.12)
    assert pointwise.loc[subject, "elpd_outcome"] == pytest.approx(np.log(joint / marker.mean()), abs=0.08)


def test_compare_sees_that_variance_matters(paper, paper_fit, hurried):
    without = quick(PAPER.replace(outcome="w ~ b0 + b1"), paper, method="svi")
    table = jv.compare({"mean only": without, "with variance": paper_fit})
    assert list(table.index) == ["with variance", "mean only"]
    assert table.loc["mean only", "difference"] < -2 * table.loc["mean only", "se_difference"]
    assert table.loc["with variance", "p_loo"] == pytest.approx(11, abs=2)
    other = jv.Fit(paper_fit.result, encode(PAPER, paper.assign(y=2 * paper["y"]))[1], PAPER)
    with pytest.raises(jv.InputError, match="differ in their marker values"):
        jv.compare([paper_fit, other])


def test_no_array_grows_with_subjects_times_draws(paper, paper_fit, monkeypatch):
    sizes, integrand = [], collapsed.Integrand

    def recording(form, coefficients, subjects):
        sizes.append(len(coefficients.log_variance) * len(subjects.visits))
        return integrand(form, coefficients, subjects)

    monkeypatch.setattr(collapsed, "Integrand", recording)
    fit = Analysed(paper_fit.result, paper_fit.cohort)
    fit.subject_effects(), fit.predict(paper), fit.check(), fit.loo()
    assert 0 < max(sizes) <= collapsed.CHUNK_ENTRIES / 11


def test_two_stage_equals_a_plain_calculation(paper, paper_fit):
    y, w = paper["y"].to_numpy().reshape(-1, 5), paper["w"].to_numpy()[::5]
    (slope, intercept), squares, *_ = np.polyfit(np.arange(5), y.T, 1, full=True)
    table = paper_fit.comparators()
    expected = sm.Logit(w, np.column_stack([np.ones(1000), intercept, slope, squares / 3])).fit(disp=0)
    np.testing.assert_allclose(
        table.loc["least squares"][["estimate", "se"]].T, [expected.params, expected.bse], rtol=1e-4
    )
    effect = table.xs("outcome[variance]", level=1)["estimate"]
    assert effect["least squares"] < 0.5 * effect["empirical Bayes"] < 0.55 * effect["joint"]

    y = y + 20
    table, mean, sd = PAPER.two_stage(paper.assign(y=y.ravel())), y.mean(1), y.std(1, ddof=1)
    power = np.polyfit(np.log(mean), np.log(sd), 1)[0]
    for name, measure in {
        "SD": sd,
        "CV": sd / mean,
        "ARV": np.abs(np.diff(y)).mean(1),
        "VIM": sd / mean**power,
    }.items():
        expected = sm.Logit(
            w, np.column_stack([stats.zscore(measure, ddof=1), stats.zscore(mean, ddof=1), np.ones(1000)])
        ).fit(disp=0)
        np.testing.assert_allclose(table.loc[name, "estimate"], expected.params, rtol=1e-4)


def test_the_cohort_table(small):
    visits = small[~((small["id"] < 9) & (small["t"] > 1))]
    table = MODEL.describe(visits, min_visits=4)
    kept = visits[visits["id"] >= 9]
    assert list(table.columns) == ["t 0", "t 1", "t 2", "t 3", "t 4", "included", "excluded"]
    assert table.loc[("subjects", "n")].tolist() == [51] * 6 + [9]
    np.testing.assert_allclose(table.loc[("y", "sd")].iloc[:5], kept.groupby("t")["y"].std())
    assert table.loc[("age", "mean"), "excluded"] == pytest.approx(small.query("id < 9")["age"].mean())
    assert table.loc[("w", "% 1"), "included"] == pytest.approx(100 * kept["w"].mean())
    irregular = MODEL.describe(visits.assign(t=visits["t"] + visits["id"] / 100))
    assert irregular.loc[("subjects", "n")].to_dict() == {
        "visit 1": 60,
        "visit 2": 60,
        "visit 3": 51,
        "visit 4": 51,
        "visit 5": 51,
        "all": 60,
    }


def test_accuracy_equals_its_definitions():
    random = np.random.default_rng(0)
    risk = random.beta(2, 5, 3000).round(2).clip(0.01)
    outcome = random.random(3000) < special.expit(0.5 * special.logit(risk))
    table = jv.accuracy(pd.DataFrame({"risk": risk, "outcome": outcome}))
    pairs = np.sign(risk[outcome][:, None] - risk[~outcome]) / 2 + 0.5
    assert table.loc["AUC", "estimate"] == pytest.approx(pairs.mean())
    assert table.loc["AUC", "se"] == pytest.approx(np.hypot(stats.sem(pairs.mean(0)), stats.sem(pairs.mean(1))))
    assert table.loc["Brier score", "estimate"] == pytest.approx(((risk - outcome) ** 2).mean())
    assert table.loc["calibration slope", "2.5%"] < 0.5 < table.loc["calibration slope", "97.5%"] < 1


def test_cross_validation_holds_subjects_out(paper, monkeypatch):
    from jvtorch.analysis.prediction import validation

    trained, fit_frozen = [], validation.fit_frozen
    monkeypatch.setattr(
        validation, "fit_frozen", lambda *given: trained.append(set(given[1].ids)) or fit_frozen(*given)
    )
    held_out = PAPER.cross_validate(
        paper, folds=2, predictions=True, method="svi", compile=True, draws=500, seed=0, progress=False
    )
    assert [set(held_out.index[held_out["fold"] != fold]) for fold in (0, 1)] == trained
    assert held_out.groupby("fold")["outcome"].sum().diff().abs().max() <= 1
    table = jv.accuracy(held_out)
    assert table.loc["AUC", "2.5%"] > 0.6
    assert table.loc["calibration slope", "2.5%"] < 1 < table.loc["calibration slope", "97.5%"]


def test_the_recommended_power_undoes_a_known_one(paper, hurried):
    visits = paper[paper["id"] < 400].assign(y=lambda each: (each["y"] + 3).clip(0) ** 2)
    model = PAPER.replace(marker="I(y ** 0.75) ~ t", outcome="w ~ level + rcs(variance, knots=[8, 12, 20])")
    table = model.power_sensitivity(visits, powers=[1], method="svi", seed=0, progress=False)
    best = table[table["recommended"]].index.unique("power").item()
    assert best == pytest.approx(0.5, abs=0.1)
    assert (
        table.loc[(best, "variance"), "marker_log_likelihood"]
        > table.loc[(1, "variance"), "marker_log_likelihood"] + 20
    )
    assert table.loc[(best, "variance"), "per"] == "percentile 90 against 10"
    assert table.loc[(best, "variance"), "ratio"] > 1


def test_simulation_has_the_stated_moments():
    visits = jv.examples.paper_simulation(40_000, seed=0)
    y, design = visits["y"].to_numpy().reshape(-1, 5), np.column_stack([np.ones(5), np.arange(5)])
    np.testing.assert_allclose(y.mean(0), design @ [4, -0.1], atol=0.03)
    expected = design @ [[0.7, 0.07], [0.07, 0.12]] @ design.T + np.exp(-0.4 + 0.15) * np.eye(5)
    np.testing.assert_allclose(np.cov(y.T), expected, rtol=0.04)
    b0, u = np.random.default_rng(0).normal([4, -0.4], np.sqrt([0.7, 0.3]), (10**6, 2)).T
    assert visits["w"].mean() == pytest.approx(special.expit(-6 + 0.75 * b0 + 2 * np.exp(u)).mean(), abs=0.008)


def test_simulation_keeps_rows_gaps_and_the_markers_own_scale(paper, paper_fit):
    design = paper.sample(frac=1, random_state=0).assign(y=lambda each: each["y"].where(each["t"] != 2))
    state = torch.get_rng_state()
    plain, logged = (
        model.simulate(design, VALUES, seed=1) for model in (PAPER, PAPER.replace(marker="log(y + 1) ~ t"))
    )
    assert torch.get_rng_state().equal(state)
    pd.testing.assert_frame_equal(plain[["id", "t"]], design[["id", "t"]])
    assert plain["y"].isna().equals(design["y"].isna())
    np.testing.assert_allclose(np.log(logged["y"] + 1), plain["y"], atol=1e-9)
    again = paper_fit.simulate(paper[["id", "t"]], seed=1)
    assert again[["y", "w"]].mean().tolist() == pytest.approx(paper[["y", "w"]].mean().tolist(), abs=0.15)
    with pytest.raises(jv.InputError, match=r"needs a value for mean\[t\]"):
        PAPER.simulate(design, {name: value for name, value in VALUES.items() if name != "mean[t]"})
