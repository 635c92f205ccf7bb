"""What to tell a user who writes as in R, where jvtorch has another word or lacks the feature."""

import re

NO_WEIGHTS = "jvtorch takes no weights: every subject and visit counts once."
NO_CLUSTERS = (
    "jvtorch has one level of grouping, the model's `subject`, whose own effects are set by `random`. "
    "It has no frailty and no robust errors. Adjust for a site or other cluster with C(site)."
)
OWN_COLUMN = "Compute it as a column of the data, and name that in the formula."


def _table(advice: dict[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


FUNCTIONS = _table(
    {
        "factor as.factor as_factor as.character": "Write C({x}) for a categorical column.",
        "ordered as.ordered": "Write C({x}), or C({x}, contr.poly) for trends over its levels.",
        "relevel fct_relevel": "Write C({x}), and give the model reference={{'{x}': ...}}.",
        "as.numeric as.double as.integer as.logical": (
            "Leave it out: numbers and conditions count as numbers. For a level of text, write I({x} == 'level')."
        ),
        "area": "Write average({x}) for the mean of the curve so far, and average({x}):time for the area under it.",
        "cluster frailty frailty.gamma frailty.gaussian Error re gr": NO_CLUSTERS,
        "tt": "For an effect that changes over follow-up, join the term to the model's `time` column: {x}:time.",
        "ns nsk": "For a natural cubic spline, write rcs({x}, knots=4). It takes one more knot than ns() takes df.",
        "s te ti t2 pspline lo": "jvtorch has no penalised smooths. Write a spline such as rcs({x}, knots=4).",
        "pol": "Write poly({x}, 2).",
        "ifelse if_else": "Write where(condition, a, b), with numbers or columns for a and b.",
        "pmin": "Write minimum(a, b).",
        "pmax": "Write maximum(a, b).",
        "min max": f"For the lesser or greater of two values, write minimum(a, b) or maximum(a, b). Else: {OWN_COLUMN}",
        "mean": "To centre or standardise a column, write center({x}) or scale({x}).",
        "ln": "Write log({x}), the natural log.",
        "ceiling": "Write I(-floor(-{x})).",
        "interaction": "Write a:b, or a * b to have the main effects too.",
        "cbind mvbind": "Give several markers or outcomes as a dictionary. No family counts successes out of trials.",
        "c": "Write a list as [1, 2, 3]. To test for several values, write I((x == 1) | (x == 2)).",
        "weights": NO_WEIGHTS,
        "Hist Event": "Give `outcome` a dictionary with a formula for each cause: Surv(time, status == 1) ~ ...",
        "is.na": f"Rows with a missing value are left out before a formula is evaluated. {OWN_COLUMN}",
        "cut ntile quantile median rank lag diff cumsum sum ave": OWN_COLUMN,
    }
)
PUNCTUATION = {
    r"\(.*%in%|\bin\s*[\[(]": "To test for several values, write I((x == 1) | (x == 2)).",
    r"%%|%/%": "Inside I(), write % for a remainder and // for whole division.",
    r"&&|\|\||!(?!=)|\b(and|or|not)\b": "Inside I(), join conditions by & and |, and negate one by ~: ~(age > 70).",
    r"::": "Leave out the package's name and the ::.",
    r"\$": "Name the column alone, without its table and the $.",
    r"Boundary\.knots": "Give the ends of a spline as lower_bound and upper_bound.",
    r",\s*(data|weights|subset|family)\s*=": "The string holds the formula alone. The data go to model.fit(visits).",
    r"\b(class|lambda|from|in|is|as|if|for|return|pass|del|global)\b": "Put a name that Python reserves in backticks.",
}
ARGUMENTS = _table(
    {
        "weights weight sample_weight freq_weights weights_col": NO_WEIGHTS,
        "data df": "The data go to the fit, as model.fit(visits) or model.fit(visits, subjects).",
        "subset": "Select the rows first, as in model.fit(visits[visits['age'] >= 65]).",
        "na.action na_action na.rm": "Visits and outcomes with missing values are left out, and the fit counts them.",
        "formula fixed": "Give JointModel its formulas as `marker` and `outcome`.",
        "id groups group": "Give JointModel the id column as `subject`.",
        "re_formula": "Give JointModel the terms that vary by subject as `random`.",
        "timevar time_var": "Give JointModel the time column as `time`.",
        "strata": "Write strata(column) in the formula of a survival outcome.",
        "cluster frailty robust": NO_CLUSTERS,
        "offset exposure": "For a count, write offset(log(exposure)) in the outcome formula.",
        "correlation corstr cov_struct": "For serial correlation, give JointModel residual='ar1' or 'unstructured'.",
        "contrasts": "Write C(column, contr.sum) in the formula, or give JointModel a `reference` level.",
        "link": "The link comes with JointModel's `family`, such as 'binary' (logit) or 'probit'.",
        "ties": "The baseline hazard is a smooth curve, so tied times need no rule.",
        "reml": "jvtorch has no REML. For maximum likelihood, call model.fit(visits, method='ml').",
        "iter n_iter n.iter": "Give model.fit() the number of `draws` to keep per chain.",
        "warmup burnin n_burnin tune thin adapt_delta control": "The sampler sets its own warm-up and tuning.",
        "method chains draws seed device checkpoint progress": "It belongs to model.fit(), not to JointModel.",
        "family random outcome time until priors reference": "It belongs to JointModel, not to model.fit().",
    }
)
# By the kind of name, as `errors.unknown` is told it.
ADVICE = {
    "model argument": ARGUMENTS,
    "fit option": ARGUMENTS,
    "column": {
        "pi": "For the number, write np.pi.",
        "na": "Rows with a missing value are left out before a formula is evaluated.",
    },
    "method": {"reml": ARGUMENTS["reml"]},
    "family": _table(
        {
            "binomial bernoulli logit logistic": "For an outcome of two classes, write family='binary'.",
            "cox coxph weibull": "For a survival time, write the outcome as Surv(time, event) and leave `family` out.",
            "normal linear": "Write family='gaussian'.",
            "multinomial categorical": "Write family='nominal'.",
            "cumulative polr": "Write family='ordinal'.",
            "quasipoisson negbin nb": "For overdispersed counts, write family='negative_binomial'.",
        }
    ),
}


def foreign_function(formula: str) -> str | None:
    """Advice on the first function of R's that a formula calls, if there is one."""
    for call in re.finditer(r"(?<![\w.])(?:np\.)?([\w.]+)\s*\(", _unquoted(formula)):
        if advice := FUNCTIONS.get(call[1]):
            column = re.match(r"(?:\s*[\w.]+\()*\s*([\w.]+)\s*[,)]", formula[call.end() :])
            advice = advice.format(x=column[1] if column else "x")
            return f"{call[1]}() is not a function of jvtorch's formulas. {advice}"
    return None


def foreign_punctuation(formula: str, otherwise: str = "") -> str:
    """Advice on a formula that could not be read."""
    bare = _unquoted(formula)
    return next((advice for pattern, advice in PUNCTUATION.items() if re.search(pattern, bare)), otherwise)


def _unquoted(formula: str) -> str:
    """The formula with blanks for what is in quotes or backticks."""
    return re.sub(r"""(['"`]).*?\1""", lambda match: " " * len(match[0]), formula)
