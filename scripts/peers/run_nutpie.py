"""nutpie on the NumPyro peer's density."""

import time

import jax
import numpy as np
import nutpie
from common import arguments, report
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model
from nutpie.compiled_pyfunc import from_pyfunc
from run_numpyro import model, start

data, chains, warmup, draws = arguments()
began = time.process_time()
prepared = initialize_model(jax.random.PRNGKey(1), model, model_args=(data,), init_strategy=start(data))
origin, unravel = ravel_pytree(prepared.param_info.z)
density = jax.jit(jax.value_and_grad(lambda flat: -prepared.potential_fn(unravel(flat))))
keep = jax.jit(lambda flat: prepared.postprocess_fn(unravel(flat))["kept"])


def _value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
    value, gradient = density(flat)
    return float(value), np.asarray(gradient)


compiled = from_pyfunc(
    len(origin),
    lambda: _value_and_gradient,
    lambda *_: lambda flat: {"kept": np.asarray(keep(flat))},
    [np.dtype("float64")],
    [keep(origin).shape],
    ["kept"],
    make_initial_point_fn=lambda _: np.array(origin),
)
trace = nutpie.sample(compiled, chains=chains, cores=1, tune=warmup, draws=draws, seed=1, progress_bar=False)
report(trace.posterior["kept"].to_numpy(), time.process_time() - began)
