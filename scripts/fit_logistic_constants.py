"""Derive the constants of jvtorch/density/families/logistic.py, and print their errors."""

import numpy as np
from scipy import optimize, special


def sigmoid_mixture(components: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Weights and slopes of normal CDFs that sum to the sigmoid.

    After the reflection in `logistic.py`, an error at logit -x reaches the result with relative
    weight at most cosh(x / 2), so that is the weight of the fit.
    """
    x = np.linspace(0, 12 + 3 * components, 1500)

    def errors(free: np.ndarray) -> np.ndarray:
        weights, slopes = special.softmax(np.r_[0, free[components:]]), np.exp(free[:components])
        return (special.ndtr(-np.outer(x, slopes)) @ weights - special.expit(-x)) * np.cosh(x / 2)

    start = np.r_[np.linspace(0, -1.3, components), np.zeros(components - 1)]
    free = optimize.least_squares(errors, start, xtol=1e-15, ftol=1e-15, gtol=1e-15, max_nfev=20_000).x
    return special.softmax(np.r_[0, free[components:]]), np.exp(free[:components]), np.abs(errors(free)).max()


def tail_polynomial(degree: int, stretch: float) -> tuple[np.ndarray, float]:
    """Coefficients of P in Phi(-z) = exp(-z^2 / 2) t P(t), t = 1 / (1 + stretch z), for z in [0, 13]."""
    z = 13 * (1 - np.cos(np.linspace(0, np.pi, 2000))) / 2
    t = 1 / (1 + stretch * z)
    basis = t[:, None] ** np.arange(1, degree + 2) / (special.erfcx(z / np.sqrt(2)) / 2)[:, None]
    weights = np.ones_like(z)
    for _ in range(200):  # Lawson's iteration toward the minimax fit
        coefficients = np.linalg.lstsq(basis * weights[:, None] ** 0.5, weights**0.5, rcond=None)[0]
        errors = np.abs(basis @ coefficients - 1)
        weights = weights * errors / (weights * errors).mean() + 1e-12
    return coefficients, errors.max()


if __name__ == "__main__":
    for components in (6, 8):
        weights, slopes, error = sigmoid_mixture(components)
        print(f"{components} components, weighted error {error:.1e}")
        print(tuple(zip(weights.round(13).tolist(), slopes.round(13).tolist(), strict=True)))
    coefficients, error = tail_polynomial(degree=7, stretch=0.3)
    print(f"normal tail, relative error {error:.1e}\n{tuple(coefficients.round(9).tolist())}")
