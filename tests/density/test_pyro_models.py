"""The full and the collapsed Pyro model."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import stats

import jvtorch as jv
from jvtorch.examples import CASES, cohort


def trace(program, **given):
    found = pyro.poutine.trace(pyro.condition(program, given)).get_trace()
    found.compute_log_prob()
    return found


@pytest.mark.parametrize("case", ["binary", "ar1", "delayed_entry"])
def test_the_full_model_summed_over_a_grid_of_effects_is_the_collapsed_one(case):
    model, visits = CASES[case].model.replace(random="1", effect_covariates="z"), cohort(case, 40)
    (full, names), (collapsed, _) = (model.pyro_model(visits, form=form) for form in ("full", "collapsed"))
    position = 0.3 * torch.arange(len(names), dtype=torch.float64).sin()
    lines = torch.linspace(-4, 12, 161, dtype=torch.float64), torch.linspace(-6, 7, 66, dtype=torch.float64)
    sites = trace(full, position=position, effects=torch.cartesian_prod(*lines)[:, None].expand(-1, 40, -1)).nodes
    subjects = sum(sites[name]["log_prob"] for name in ("effects", "marker", "outcome")).logsumexp(0) + np.log(
        0.1 * 0.2
    )
    total = subjects.sum() + sum(sites[name]["log_prob"] for name in ("position", "entry") if name in sites)
    expected = trace(collapsed, position=position)
    assert float(total) == pytest.approx(float(expected.log_prob_sum()), abs=2e-3)
    torch.testing.assert_close(sites["parameters"]["value"], expected.nodes["parameters"]["value"])


def test_predictive_draws_from_the_stated_prior_and_on_to_the_data(small):
    priors = {"mean[t]": "normal(-1, 0.3)", "outcome[b0]": "normal(0.5, 0.2)", "random_sd": "half_normal(2)"}
    program, names = jv.examples.PAPER_MODEL.replace(priors=priors).pyro_model(small)
    pyro.set_rng_seed(0)
    drawn = pyro.infer.Predictive(pyro.poutine.uncondition(program), num_samples=150)()
    laws = {"mean[t]": stats.norm(-1, 0.3), "outcome[b0]": stats.norm(0.5, 0.2), "random_sd[b1]": stats.halfnorm(0, 2)}
    for name, law in laws.items():
        assert stats.kstest(drawn[name].flatten(), law.cdf).pvalue > 0.005, name
    assert drawn["parameters"].numel() == drawn["position"].numel() == 150 * len(names)
    b0, b1, u = drawn["effects"][..., None].unbind(2)
    residuals = (drawn["marker"] - b0 - b1 * torch.arange(5)) / (u / 2).exp()
    assert [residuals.mean(), residuals.std()] == pytest.approx([0, 1], abs=0.02)
    assert drawn["outcome"].shape == (150, 60)


def test_setting_the_named_sites_gives_a_cohort_at_those_values():
    visits, values = jv.examples.paper_simulation(4000), jv.examples.PAPER_VALUES
    program, _ = jv.examples.PAPER_MODEL.pyro_model(visits)
    pyro.set_rng_seed(0)
    given = {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    sites = trace(pyro.poutine.uncondition(program), **given).nodes
    assert not sites["marker"]["is_observed"]
    effects = pd.DataFrame(sites["effects"]["value"])
    np.testing.assert_allclose(effects.mean(), [4, -0.1, -0.4], atol=0.04)
    np.testing.assert_allclose(effects.var(), [0.7, 0.12, 0.3], rtol=0.07)
    assert float(sites["outcome"]["value"].mean()) == pytest.approx(visits["w"].mean(), abs=0.03)


@pytest.mark.parametrize("case", ["binary", "delayed_entry", "unstructured"])
def test_the_full_model_can_be_rendered(case):
    graph = pyro.render_model(CASES[case].model.pyro_model(cohort(case, 60))[0]).source
    for edge in ("position -> effects", "effects -> marker", "effects -> outcome", '"mean[t]"'):
        assert edge in graph


def test_the_full_model_runs_under_pyros_own_algorithms(small):
    program, _ = jv.examples.PAPER_MODEL.pyro_model(small)
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        guide = pyro.infer.autoguide.AutoNormal(program)
        svi = pyro.infer.SVI(program, guide, pyro.optim.Adam({"lr": 0.1}), pyro.infer.Trace_ELBO())
        losses = [svi.step() for _ in range(60)]
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:3])
