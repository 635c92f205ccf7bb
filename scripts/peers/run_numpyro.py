"""NumPyro's NUTS on the paper's model and priors. The subjects' coefficients are centred if the command says so."""

import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import arguments, report
from numpyro.infer import MCMC, NUTS, init_to_value

numpyro.enable_x64()
CENTRED = "centred" in sys.argv
POPULATION = ("beta", "root", "mu", "precision", "on_own", "on_rest", "at_mean")  # these get a dense mass matrix


def model(data: dict[str, Any]) -> None:
    """All subject effects are latent. The site `kept` gathers the population's parameters."""
    size, _, q = data["design"].shape
    beta = numpyro.sample("beta", dist.Normal(0, 1000**0.5).expand([q]))
    root = numpyro.sample("root", dist.ImproperUniform(dist.constraints.lower_cholesky, (), (q, q)))
    log_pivots, inverse = jnp.log(jnp.diag(root)), jax.scipy.linalg.solve_triangular(root, jnp.eye(q), lower=True)
    # InverseWishart(3, 0.1 I) on the covariance, with the Jacobian of its Cholesky factor.
    numpyro.factor("covariance", -((4 + jnp.arange(q)) * log_pivots).sum() - 0.05 * (inverse**2).sum())
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    psi = numpyro.sample("precision", dist.Gamma(0.01, 0.01)) ** -0.5
    if CENTRED:
        own = numpyro.sample("b", dist.MultivariateNormal(beta, scale_tril=root).expand([size]))
    else:
        own = beta + numpyro.sample("b", dist.Normal().expand([size, q])) @ root.T
    log_variance = mu + psi * numpyro.sample("u", dist.Normal().expand([size]))
    variance = jnp.exp(log_variance)
    residual = data["mask"] * (data["marker"] - (data["design"] * own[:, None]).sum(-1))
    numpyro.factor("marker", -0.5 * (data["mask"].sum(1) * log_variance + (residual**2).sum(1) / variance).sum())

    on_own = numpyro.sample("on_own", dist.Normal(0, data["coefficient_prior_sd"]))
    columns = 1 + data["spline"] + data["covariates"].shape[1]
    on_rest = numpyro.sample("on_rest", dist.Normal(0, data["prior_sd"]).expand([columns]))
    intercept = numpyro.sample("at_mean", dist.ImproperUniform(dist.constraints.real, (), ())) - on_own @ beta
    numpyro.factor("intercept", -(intercept**2) / 200)
    linear = intercept + own @ on_own + on_rest[0] * variance
    if data["spline"]:
        low, middle, high = (jnp.maximum(variance - knot, 0) ** 3 for knot in (1, 3, 5))
        linear += on_rest[1] * (low - 2 * middle + high) + data["covariates"] @ on_rest[2:]
    numpyro.sample("outcome", dist.Bernoulli(logits=linear), obs=data["outcome"])

    sd = jnp.linalg.norm(root, axis=1)
    correlations = (root @ root.T / jnp.outer(sd, sd))[jnp.tril_indices(q, -1)]
    numpyro.deterministic("kept", jnp.hstack([beta, sd, correlations, mu, psi, intercept, on_own, on_rest]))


def start(data: dict[str, Any]) -> Any:
    """An initial point near the truth, in the peers' favour."""
    q = data["design"].shape[2]
    on_rest = jnp.zeros(1 + data["spline"] + data["covariates"].shape[1])
    values = {"root": 0.5 * jnp.eye(q), "at_mean": -1.0, "precision": 2.0, "mu": 0.0, "beta": 4 * jnp.eye(q)[0]}
    return init_to_value(values=values | {"on_own": jnp.zeros(q), "on_rest": on_rest})


if __name__ == "__main__":
    data, chains, warmup, draws = arguments()
    began = time.process_time()
    settings = {"num_warmup": warmup, "num_samples": draws, "num_chains": chains, "chain_method": "sequential"}
    # With a bar it steps from Python. One compiled loop over a large cohort exhausts memory under JAX 0.12.
    sampler = MCMC(NUTS(model, init_strategy=start(data), dense_mass=[POPULATION]), progress_bar=True, **settings)
    sampler.run(jax.random.PRNGKey(1), data, extra_fields=("~z.b", "~z.u"))
    kept = np.asarray(sampler.get_samples(True)["kept"])
    report(kept, time.process_time() - began, on_gpu=jax.default_backend() == "gpu")
