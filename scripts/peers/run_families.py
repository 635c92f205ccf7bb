"""NumPyro's NUTS over every subject's effects, for the cases of `jvtorch.examples.CASES`.

Takes CSV CASE CHAINS WARMUP DRAWS KNOTS, the last being a JSON list of the baseline's knots in log time. It shares
no code with jvtorch, and prints each parameter's summary under jvtorch's name for it.
"""

import json
import sys
import time
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from common import report
from numpyro.infer import MCMC, NUTS, init_to_median
from scipy.integrate import quad
from scipy.interpolate import BSpline

numpyro.enable_x64()
CLASSES = ["none", "mild", "severe"]
EFFECTS = {"ar1": ["b0", "log_variance"], "unstructured": ["log_variance"], "mixed": ["b0", "b1"], "least_squares": []}
TERMS = {
    "curved": ["b0", "b1", "I(b0 ** 2)", "log_variance", "b0:b1"],
    "unstructured": ["log_variance", "z"],
    "mixed": ["b0", "b1"],
}


def read(path: str, knots: list[float]) -> dict[str, Any]:
    """The marker on a full grid with its mask, and the subjects' columns."""
    visits = pd.read_csv(path, keep_default_na=False)
    marker = visits.pivot(index="id", columns="t", values="y")
    data = {name: column.to_numpy() for name, column in visits.groupby("id").first().items()}
    data |= {"y": marker.fillna(0).to_numpy(), "mask": marker.notna().to_numpy(), "t": marker.columns.to_numpy(float)}
    if "w" in data and isinstance(data["w"][0], str):
        data["w"] = np.array([CLASSES.index(each) for each in data["w"]])
    if knots:
        spline = BSpline([*knots[:1] * 2, *knots, *knots[-1:] * 2], np.eye(len(knots) + 1), 2)
        data["shapes"] = spline(np.log(data["end"]).clip(knots[0], knots[-1]))
        data["integrals"] = np.array(
            [
                [
                    quad(lambda x, j=j: spline(min(max(x, knots[0]), knots[-1]))[j], 0, end)[0]
                    for j in range(len(knots) + 1)
                ]
                for end in np.log(data["end"])
            ]
        )
    return data


def _effects(names: list[str], centre: dict[str, Any], size: int) -> tuple[dict[str, Any], Any]:
    """Each subject's effects, non-centred, and their population's Cholesky factor."""
    if not names:
        return dict(centre), None
    root = jnp.diag(jnp.stack([numpyro.sample(f"random_sd[{name}]", dist.HalfNormal(1)) for name in names]))
    if len(names) > 1:
        factor = numpyro.sample("factor", dist.LKJCholesky(len(names), 2))
        root = root @ factor
        for first, second in combinations(range(len(names)), 2):
            numpyro.deterministic(f"random_corr[{names[first]},{names[second]}]", factor[first] @ factor[second])
    deviations = numpyro.sample("scores", dist.Normal().expand([size, len(names)])) @ root.T
    return centre | {name: centre[name] + deviations[:, index] for index, name in enumerate(names)}, root


def _marker(case: str, data: dict[str, Any], own: dict[str, Any], log_variance: Any) -> None:
    t, mask = data["t"], data["mask"]
    mean = jnp.reshape(own["b0"], (-1, 1)) + jnp.reshape(own["b1"], (-1, 1)) * t
    standard, correlation = mask * (data["y"] - mean) * jnp.exp(-log_variance / 2), None
    numpyro.factor("scale", -0.5 * (mask * log_variance).sum())
    if case in ("ar1", "least_squares"):
        rho = numpyro.sample("residual_corr", dist.TruncatedNormal(0.5, 0.5, low=0, high=1))
        correlation = rho ** np.abs(t[:, None] - t)
    if case == "unstructured":
        factor = numpyro.sample("residual_factor", dist.LKJCholesky(len(t), 2))
        correlation = factor @ factor.T
        for first, second in combinations(range(len(t)), 2):
            numpyro.deterministic(f"residual_corr[{first},{second}]", correlation[first, second])
    if correlation is None:
        return numpyro.factor("marker", -0.5 * (standard**2).sum())
    patterns, owner = np.unique(mask, axis=0, return_inverse=True)
    padded = jnp.where(patterns[:, :, None] & patterns[:, None], correlation, np.eye(len(t)))
    distance = jnp.einsum("ni,nij,nj->", standard, jnp.linalg.inv(padded)[owner], standard)
    numpyro.factor("marker", -0.5 * (distance + jnp.linalg.slogdet(padded)[1][owner].sum()))


def _survival(data: dict[str, Any], linear: Any) -> tuple[Any, Any]:
    intercept = numpyro.sample("baseline[Intercept]", dist.Normal(0, 5))
    names = [f"shape{index + 1}" for index in range(data["shapes"].shape[1])] if "shapes" in data else ["shape"]
    shapes = jnp.stack([numpyro.sample(f"baseline[{name}]", dist.TruncatedNormal(1, 1, low=0)) for name in names])
    log_time = np.log(data["end"])
    log_cumulative = intercept + data.get("integrals", log_time[:, None]) @ shapes + linear
    log_hazard = log_cumulative + jnp.log(data.get("shapes", np.ones((1, 1))) @ shapes) - log_time
    numpyro.factor("outcome", (data["w"] * log_hazard - jnp.exp(log_cumulative)).sum())
    return intercept, shapes[0]


def model(case: str, data: dict[str, Any]) -> None:
    """The marker, then the outcome."""
    size, z = len(data["y"]), data["z"]
    centre = {
        name: numpyro.sample(f"mean[{term}]", dist.Normal(0, 10)) for name, term in (("b0", "Intercept"), ("b1", "t"))
    }
    centre["log_variance"], varying = numpyro.sample("log_variance[Intercept]", dist.Normal(0, 2)), 0.0
    if case == "variance":
        on_t, on_z = (numpyro.sample(f"log_variance[{name}]", dist.Normal(0, 2)) for name in "tz")
        varying = on_t * data["t"] + on_z * z[:, None]
        average = (varying * data["mask"]).sum() / data["mask"].sum()
        centre["log_variance"], varying = centre["log_variance"] + average, varying - average
    own, root = _effects(EFFECTS.get(case, ["b0", "b1", "log_variance"]), centre, size)
    _marker(case, data, own, jnp.reshape(own["log_variance"], (-1, 1)) + varying)
    if case == "least_squares":
        return

    values = own | {"Intercept": 1, "z": z, "I(b0 ** 2)": own["b0"] ** 2, "b0:b1": own["b0"] * own["b1"]}
    terms = ["Intercept"] * (case not in ("ordinal", "survival", "delayed_entry"))
    terms += TERMS.get(case, ["b0", "log_variance", "z"])
    groups = [f"outcome[{level}]" for level in CLASSES[1:]] if case == "nominal" else ["outcome"]
    slopes = [{term: numpyro.sample(f"{group}[{term}]", dist.Normal(0, 2)) for term in terms} for group in groups]
    linear, *others = (sum(each[term] * values[term] for term in terms) for each in slopes)
    if case in ("survival", "delayed_entry"):
        intercept, shape = _survival(data, linear)
        if case == "delayed_entry":  # over the population, g is normal
            on_effects = jnp.array([slopes[0]["b0"], 0, slopes[0]["log_variance"]])
            mean = sum(slopes[0][term] * (centre | {"z": z})[term] for term in terms)
            points, weights = np.polynomial.hermite_e.hermegauss(40)
            log_hazard = (intercept + shape * np.log(data["entry"].clip(1e-300)) + mean)[:, None]
            survival = jnp.exp(-jnp.exp(log_hazard + jnp.linalg.norm(on_effects @ root) * points))
            numpyro.factor("entry", -jnp.log(survival @ weights).sum())
        return
    outcome = dist.Bernoulli(jax.scipy.special.ndtr(linear)) if case == "probit" else dist.Bernoulli(logits=linear)
    if case == "ordinal":
        cuts = numpyro.sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        numpyro.factor("cuts_prior", dist.Normal(0, 5).log_prob(cuts).sum())
        for index in range(2):
            numpyro.deterministic(f"cutpoint[{CLASSES[index]}|{CLASSES[index + 1]}]", cuts[index])
        outcome = dist.OrderedLogistic(linear, cuts)
    elif case == "nominal":
        outcome = dist.Categorical(logits=jnp.stack([0 * linear, linear, *others], 1))
    elif case == "gaussian":
        outcome = dist.Normal(linear, numpyro.sample("outcome_sd", dist.HalfNormal(2)))
    elif case == "poisson":
        outcome = dist.Poisson(data["years"] * jnp.exp(linear))
    elif case == "negative_binomial":
        dispersion = numpyro.sample("outcome_dispersion", dist.HalfNormal(1))
        outcome = dist.NegativeBinomial2(data["years"] * jnp.exp(linear), 1 / dispersion)
    numpyro.sample("outcome", outcome, obs=data["w"] if case == "gaussian" else data["w"].astype(int))


if __name__ == "__main__":
    from arviz_stats.base import array_stats

    case, (chains, warmup, draws) = sys.argv[2], map(int, sys.argv[3:6])
    data, began = read(sys.argv[1], json.loads(sys.argv[6])), time.process_time()
    settings = {"num_warmup": warmup, "num_samples": draws, "num_chains": chains, "chain_method": "sequential"}
    sampler = MCMC(NUTS(lambda: model(case, data), init_strategy=init_to_median), progress_bar=False, **settings)
    sampler.run(jax.random.PRNGKey(1), extra_fields=["diverging"] + ["~z.scores"] * (case != "least_squares"))
    kept = {name: np.asarray(each) for name, each in sampler.get_samples(True).items() if each.ndim == 2}
    seconds = time.process_time() - began
    summary = {name: [each.mean(), each.std(), float(array_stats.mcse(each))] for name, each in kept.items()}
    print(json.dumps(summary))
    report(np.stack(list(kept.values()), 2), seconds, divergences=sampler.get_extra_fields()["diverging"].sum())
