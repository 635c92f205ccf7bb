"""A methods paragraph for a paper, written from the model."""

from collections.abc import Mapping
from importlib.metadata import version

from jvtorch.data.composite import competing_places
from jvtorch.fitting.result import Result
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import Term
from jvtorch.report.names import Names
from jvtorch.report.wording import listed
from jvtorch.values.columns import label
from jvtorch.version import __version__

REFERENCES = {
    "Elliott, Sammel & Faul 2012": "Elliott MR, Sammel MD, Faul J (2012). Associations between variability of risk "
    "factors and health outcomes in longitudinal studies. Statistics in Medicine 31, 2745-2756.",
    "Royston & Parmar 2002": "Royston P, Parmar MKB (2002). Flexible parametric proportional-hazards and "
    "proportional-odds models for censored survival data. Statistics in Medicine 21, 2175-2197.",
    "Neal 2011": "Neal RM (2011). MCMC using Hamiltonian dynamics. In Handbook of Markov Chain Monte Carlo, 113-162.",
    "Vehtari et al. 2021": "Vehtari A, Gelman A, Simpson D, Carpenter B, Bürkner PC (2021). Rank-normalization, "
    "folding, and localization: an improved R-hat for assessing convergence of MCMC. Bayesian Analysis 16, 667-718.",
    "Yao et al. 2018": "Yao Y, Vehtari A, Simpson D, Gelman A (2018). Yes, but did it work? Evaluating variational "
    "inference. Proceedings of Machine Learning Research 80, 5581-5590.",
    "Paszke et al. 2019": "Paszke A, Gross S, Massa F, et al. (2019). PyTorch: an imperative style, high-performance "
    "deep learning library. Advances in Neural Information Processing Systems 32.",
    "Bingham et al. 2019": "Bingham E, Chen JP, Jankowiak M, et al. (2019). Pyro: deep universal probabilistic "
    "programming. Journal of Machine Learning Research 20(28), 1-6.",
}
RESIDUALS = {"normal": "normal", "student_t": "Student-t", "contaminated": "contaminated normal", "ordinal": "normal"}
REGRESSIONS = {"binary": "logistic", "cloglog": "complementary log-log", "ordinal": "proportional-odds"}
REGRESSIONS |= {
    "nominal": "multinomial logistic",
    "gaussian": "linear",
    "poisson": "Poisson",
    "survival": "proportional-hazards",
}


def methods(result: Result, labels: Mapping[str, str] | None = None) -> tuple[str, list[str]]:
    """The paragraph, and the references that it cites."""
    encoding, data = result.blueprint.encoding, result.data
    kind = "a joint model of within-person variability" if result.outcomes else "a mixed location-scale model"
    sentences = [
        f"We fitted {kind} (Elliott, Sammel & Faul 2012) to {data.visits:,} measurements of {data.subjects:,} subjects."
    ]
    for prefix in result.markers:
        sentences += _marker(Names(encoding, labels, prefix[:-1]))
    if len(result.markers) > 1:
        sentences.append("Subject effects could correlate across markers, and residuals could not.")
    sentences += [_outcome(Names(encoding, labels, outcome=prefix[:-1])) for prefix in result.outcomes]
    for group in (group for group in competing_places(encoding) if len(group) > 1):
        causes = [Names(encoding, labels, outcome=[*result.outcomes][place][:-1]).outcome for place in group]
        sentences.append(f"The events {listed(causes)} competed, with cause-specific hazards.")
    sentences += ["Missing visits were taken to be missing at random.", *_estimation(result)]
    sentences.append(
        f"We used jvtorch {__version__}, on PyTorch {version('torch')} (Paszke et al. 2019) and Pyro "
        f"{version('pyro-ppl')} (Bingham et al. 2019)."
    )
    text = " ".join(sentences)
    return text, [full for short, full in REFERENCES.items() if short in text]


def _terms(terms: list[Term], names: Names) -> str:
    def word(text: str) -> str:
        if not names.of_outcome.model.is_latent(text):
            return names.of(text)
        meaning = names.predictor(text).split(": ")[-1].removesuffix(", in its units squared")
        return f"their {'change in ' * (' per unit of ' in meaning)}{meaning}"

    return listed([" by ".join(word(factor.text) for factor in term) for term in terms if term])


def _marker(names: Names) -> list[str]:
    model = names.encoding.model
    own = ["intercept"] * (() in model.random_terms) + [f"coefficients for {_terms(model.random_terms, names)}"] * any(
        model.random_terms
    )
    own += ["residual variance"] * bool(model.random_variance) + ["serial correlation"] * model.random_inertia
    own += [f"trend in that variance over {_terms(model.own_variance_terms, names)}"] * bool(model.own_variance_terms)
    serial = {"independent": "independent", "ar1": "first-order autoregressive", "unstructured": "freely correlated"}
    sentences = [
        f"The mean of {names.modelled} "
        + (f"depended on {_terms(model.marker_terms, names)}" if any(model.marker_terms) else "was constant")
        + f", with {serial[model.residual]} {RESIDUALS[model.distribution]} residuals."
    ]
    if own:
        relation = {"all": "correlated", "coefficients": "correlated, the variance aside", "none": "independent"}
        sentences.append(
            f"Each subject had their own {listed(own)}"
            + f", which were {relation[model.correlate]}" * (len(own) > 1)
            + "."
        )
    return sentences + _options(model, names)


def _options(model: Specification, names: Names) -> list[str]:
    shifts = list(filter(model.shifts_with, model.effect_terms)) if names.encoding.effect_covariates else []
    ends = zip(("below", "above"), model.limits or (), strict=False)
    limits = [f"at or {way} {names.of(label(limit))}" for way, limit in ends if limit is not None]
    return [
        sentence
        for sentence, applies in (
            (f"The means of these effects depended on {_terms(shifts, names)}.", shifts),
            (f"The residual variance depended on {_terms(model.variance_terms, names)}.", any(model.variance_terms)),
            (f"The variance between subjects depended on {_terms(model.between_terms, names)}.", model.between_terms),
            (f"Values {' or '.join(limits)} were censored.", limits),
            ("The transform was a rising spline, estimated with the model.", model.transform),
            ("Ratings arose from it through estimated cutpoints.", model.distribution == "ordinal"),
            (f"Visits after {names.of(str(model.until))} were left out.", model.until is not None),
        )
        if applies
    ]


def _outcome(names: Names) -> str:
    model = names.of_outcome.model
    kind = REGRESSIONS.get(model.family, model.family.replace("_", " "))
    text = f"Each subject's outcome, {names.event}, followed a {kind} regression"
    text += f" on {_terms(model.outcome_terms, names)}" * any(model.outcome_terms)
    text += "".join(f", with the offset {names.of(each.text)}" for each in model.offsets)
    if model.has_follow_up:
        has_knots = model.baseline == "spline"
        text += f", with a {'spline baseline (Royston & Parmar 2002)' if has_knots else 'Weibull baseline'}"
        text += f" for each level of {names.of(model.stratum.text)}" if model.stratum else ""
        text += ", allowing for interval censoring" * bool(model.interval) + ", from each subject's entry" * bool(
            model.follow_up[0]
        )
    changing = [names.of(name) for name in model.covariates if name in getattr(names.whole, "changing", ())]
    return text + f"; the last value of {listed(changing)} was carried forward" * bool(changing) + "."


def _estimation(result: Result) -> list[str]:
    (chains, draws, _), summary, run = result.draws.shape, result.summary, result.run
    integral = "importance sampling" if run.rule.by_points else "quadrature"
    if run.method == "ml":
        return [
            f"We maximised the likelihood, integrating the subject effects out by {integral}, and give Wald intervals."
        ]
    priors = "were weakly informative" + " unless stated" * bool(result.blueprint.encoding.model.priors)
    how = (
        f"by Hamiltonian Monte Carlo (Neal 2011), in {chains} chains of {draws:,} draws; the largest R-hat was "
        f"{summary['r_hat'].max():.3f} and the smallest effective sample size {summary['ess_bulk'].min():,.0f} "
        "(Vehtari et al. 2021)"
        if run.method == "hmc"
        else f"by variational inference with an importance correction, "
        f"whose Pareto k was {run.pareto_k:.2f} (Yao et al. 2018)"
    )
    return [
        f"Priors {priors}. With the subject effects integrated out by {integral}, we drew from the posterior {how}.",
        "Effects are posterior medians with 95% credible intervals.",
    ]
