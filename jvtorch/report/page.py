"""The report: one self-contained HTML page."""

import base64
import io
import warnings
from collections.abc import Mapping
from functools import partial
from html import escape

import pandas as pd
from matplotlib.figure import Figure

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.checks.predictive import failed_notes
from jvtorch.analysis.comparisons.comparators import PER_SD
from jvtorch.analysis.contrasts import Contrasts, outcome_effects
from jvtorch.analysis.covariance import for_each_marker, intraclass_correlation, lacking_columns, within_covariance
from jvtorch.analysis.description import describe, outcome_groups, table_one, waves, without_wave
from jvtorch.analysis.occasions import stand_in
from jvtorch.errors import DataWarning
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.formulas.terms import COURSE
from jvtorch.report import plots, printing
from jvtorch.report.answer import answer, opening
from jvtorch.report.data_plots import draw_missingness, draw_spaghetti
from jvtorch.report.equations import describe_model
from jvtorch.report.methods import methods
from jvtorch.report.names import Names
from jvtorch.report.robustness import Robustness
from jvtorch.report.withheld import Withheld
from jvtorch.report.wording import listed
from jvtorch.values.disclosure import LEAST_CELL
from jvtorch.version import __version__

MOST_TRACES, NARROW_INCHES = 48, 5
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1140px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em } h2 { font-size: 1.2em; margin-top: 2em; border-bottom: 1px solid #ccd }
p { max-width: 52em } img { max-width: 100% } pre, .table { overflow-x: auto } pre { font-size: 13px }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; margin: .8em 0 }
th, td { padding: .2em .7em; text-align: right; white-space: nowrap; border-bottom: 1px solid #e4e7ea }
tbody th, .words td { text-align: left; font-weight: normal } .words td { white-space: normal }
.answer { font-size: 1.15em } .reference { font-size: 13px; margin: .3em 0 } h1, p { overflow-wrap: anywhere }
.figure { overflow-x: auto } .figure img { min-width: 620px }
.checks td:last-child { white-space: normal; text-align: left; min-width: 22em }
@media (max-width: 700px) { tbody th { white-space: normal; min-width: 5em } th, td { padding: .2em .4em } }
.good, .bad, .note { padding: .6em 1em; border-left: 4px solid }
.good { background: #eaf5ec; border-color: #2e7d32 } .bad { background: #fdecea; border-color: #c62828 }
.note { background: #fff6e0; border-color: #d99a00 }
"""


def _text(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>' if text else ""


def _heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _table(frame: pd.DataFrame, kind: str = "", header: bool = True) -> str:
    with pd.option_context("display.max_colwidth", None):
        table = frame.to_html(escape=True, border=0, na_rep="", float_format=_number, index_names=False, header=header)
    return f'<div class="table {kind}">{table}</div>'


def _image(figure: Figure, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 2})
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    kind = "figure" if figure.get_figwidth() > NARROW_INCHES else ""  # on a phone it scrolls, to stay legible
    return f'<div class="{kind}"><img alt="{escape(description)}" src="{source}"></div>'


def render(fit: Analysed, individuals: bool, labels: Mapping[str, str] | None, robustness: Robustness | None) -> str:
    """The page."""
    encoding = fit.result.blueprint.encoding
    markers = listed([names.marker for names in _each_marker(fit, labels)])
    outcomes = " or ".join(Names(encoding, labels, outcome=prefix[:-1]).outcome for prefix in fit.result.outcomes)
    title = escape(f"The variability of {markers}" + f", and {outcomes}" * bool(outcomes))
    parts = [f"<h1>{title}</h1>"]
    if individuals or fit.result.data.subjects - fit.result.data.without_visits >= LEAST_CELL:
        parts += _sections(fit, Withheld(fit, individuals), labels, robustness)
    else:
        parts.append(
            _text(f"Under {LEAST_CELL} subjects have visits, so only individuals=True shows the results.", "note")
        )
    parts.append(_text(f"Written by jvtorch {__version__}."))
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}"><title>{title}</title>'
    head += f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{STYLE}</style>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"


def _each_marker(fit: Analysed, labels: Mapping[str, str] | None) -> list[Names]:
    return [Names(fit.result.blueprint.encoding, labels, prefix[:-1]) for prefix in fit.result.markers]


def _sections(
    fit: Analysed, withheld: Withheld, labels: Mapping[str, str] | None, robustness: Robustness | None
) -> list[str]:
    result, encoding, failed = fit.result, fit.result.blueprint.encoding, _failed_checks(fit, withheld)
    summary, random = withheld.rows(result.summary), [each.random.names for each in encoding.markers]
    parts = [
        *(_text(each, "answer") for each in answer(result, labels, withheld.predictors)),
        *(_text(each, "bad") for each in opening(result, failed)),
        _text(withheld.text(printing.verdict(result)), "bad" if result.problems else "note" if failed else "good"),
        *(_text(withheld.text(note), "note") for note in [*printing.cautions(result), *printing.readings(result)]),
        _text(_privacy(fit, withheld), "note" if withheld.parameters else ""),
        *(part for prefix in result.outcomes for part in _effects(fit, prefix, withheld, labels)),
        *(_robustness(robustness, withheld, labels) if robustness else []),
        *_methods(fit, labels),
        _heading("Model"),
        f"<pre>{escape(describe_model(encoding.model, random, result.maximum is None))}</pre>",
        *_data(fit, withheld, labels),
        _heading("Estimates"),
        _text(f"In the data's units, by {printing.method_line(result)}. {printing.repeating(result)}"),
        _table(printing.format_summary(summary)),
    ]
    for names in _each_marker(fit, labels):
        parts += _learned_scale(fit, withheld, names) + _covariance(fit, withheld, names)
    if result.run.method == "hmc":
        worst = summary["r_hat"].nlargest(MOST_TRACES).index
        parts += [
            _heading("Traces"),
            _image(plots.traces(fit, [name for name in result.names if name in worst]), "Traces"),
        ]
    if fit.has_data:
        return parts + _subjects(fit, withheld.individuals, labels) + _checks(fit, withheld, labels)
    return [*parts, _heading("Checks"), _text("The checks need the data. Open the fit with jv.load(path, visits).")]


def _privacy(fit: Analysed, withheld: Withheld) -> str:
    if withheld.individuals:
        return "This page shows values of single subjects."
    if not fit.has_data:
        return "Without the data, the parameters of a level that few subjects have cannot be found and withheld."
    parameters = f", including {len(withheld.parameters)} of the model's parameters" * bool(withheld.parameters)
    return f"Whatever rests on under {LEAST_CELL} subjects is left out{parameters}. individuals=True shows it."


def _failed_checks(fit: Analysed, withheld: Withheld) -> dict[str, str] | None:
    if not fit.has_data:
        return fit.failed_checks
    shown = failed_notes(withheld.all_checks(fit.all_checks()))
    return shown | ({"a withheld check": ""} if len(shown) < len(failed_notes(fit.check())) else {})


def _methods(fit: Analysed, labels: Mapping[str, str] | None) -> list[str]:
    text, references = methods(fit.result, labels)
    return [_heading("Methods"), _text(text), *(_text(each, "reference") for each in references)]


def _robustness(robustness: Robustness, withheld: Withheld, labels: Mapping[str, str] | None) -> list[str]:
    if any(
        name in rare for effect in robustness.original for name in effect.held for rare in withheld.predictors.values()
    ):
        return []
    return [
        _heading("Is the effect real?"),
        _text(withheld.text(robustness.paragraph(labels)), "good" if robustness.holds else "note"),
        _image(robustness.plot(labels=labels), "The effect under each rival explanation"),
    ]


def _of(names: Names) -> str:
    return f": {names.marker}" * bool(names.marker_prefix)


def _learned_scale(fit: Analysed, withheld: Withheld, names: Names) -> list[str]:
    has_rare_rating = any(name.startswith(f"{names.marker_prefix}marker_cutpoint") for name in withheld.parameters)
    if fit.result.markers[names.marker_prefix].blueprint.joint.curve is None or has_rare_rating:
        return []
    return [
        _heading(f"The marker's scale{_of(names)}"),
        _text("Levels and variances are on the model's scale. Where it is steep, a recorded unit counts for more."),
        _image(
            plots.transform(fit, marker=names.marker_prefix[:-1], labels=names.labels),
            "The learned scale of the marker",
        ),
    ]


def _covariance(fit: Analysed, withheld: Withheld, names: Names) -> list[str]:
    encoding, result = names.encoding, fit.result.markers[names.marker_prefix]
    if lacking_columns(encoding) or (encoding.time and not encoding.typical_times):
        return []
    if (
        f"{names.marker_prefix}log_variance[Intercept]" in withheld.parameters
    ):  # it is the variance at a rare reference level
        return []
    kinds = within_covariance, partial(within_covariance, correlation=True), intraclass_correlation
    tables = [for_each_marker(each, result, None, None) for each in kinds]
    name = tables[0].index.name
    shown = [f"{name} {_number(time) if isinstance(time, float) else time}" for time in tables[0].index]
    return [
        _heading(f"Covariance within a subject{_of(names)}"),
        _text(
            "The covariance of one subject's markers, with other predictors at their mean or reference level."
            + " It is on the model's scale, before any limit or rating."
            * bool(result.blueprint.joint.curve or encoding.model.limits)
            + " The visits have no order, so these are any two." * (encoding.time is None)
        ),
        _table(tables[0].set_axis(shown).set_axis(shown, axis=1)),
        _text("Their correlation."),
        _table(tables[1].set_axis(shown).set_axis(shown, axis=1)),
        _text("The intraclass correlation: the share of the variance that lies between subjects."),
        _table(tables[2].set_axis(shown)),
    ]


def _effects(fit: Analysed, prefix: str, withheld: Withheld, labels: Mapping[str, str] | None) -> list[str]:
    contrasts, individuals, rare = Contrasts(fit.result, prefix), withheld.individuals, withheld.predictors[prefix]
    if not contrasts.predictors:
        return []
    table = outcome_effects(contrasts, {}).drop(columns="scale")
    table = table[~table.index.isin(rare, 0)]
    shown = Names(fit.result.blueprint.encoding, labels, outcome=prefix[:-1])
    table = table.rename(columns={contrasts.measure: contrasts.family.effect_scale})
    table = table.rename(
        index=lambda name: shown.predictor(name).split(", in its")[0], level=0 if table.index.nlevels > 1 else None
    )
    table[["value", "against"]] = table[["value", "against"]].map(
        lambda each: each if isinstance(each, str) else _number(each)
    )
    parts = [
        _heading(f"Effects on {shown.outcome}"),
        _text(
            f"{'Estimates' if fit.result.maximum else 'Posterior medians'} and 95% intervals, "
            "with the other predictors at their mean or reference level."
            + " The SD of a term that follows the marker is that at entry."
            * any(map(COURSE.fullmatch, contrasts.predictors))
        ),
        _table(table),
    ]
    if curves := [name for name in contrasts.predictors if contrasts.is_continuous(name) and name not in rare]:
        rug = "subjects' own estimates" if individuals and fit.has_data else "percentiles of the fitted population"
        parts += [
            _image(
                plots.effects(fit, curves, outcome=prefix[:-1], individuals=individuals, labels=labels), "Effect curves"
            ),
            _text(f"The rugs mark {rug}."),
        ]
    if fit.has_data and isinstance(fit.result.blueprint, Blueprint):
        with warnings.catch_warnings(record=True, action="always", category=DataWarning) as problems:
            table = fit.comparators()
        parts += [_heading("Beside simpler methods"), *_comparators(withheld.rows(table, 1), individuals)]
        parts += [_text(str(each.message), "note") for each in problems if each.category is DataWarning]
    return parts


def _comparators(table: pd.DataFrame, individuals: bool) -> list[str]:
    known = table[individuals | (table["subjects"] >= LEAST_CELL)].dropna()
    if known.empty:
        return []
    cells = pd.Series(
        [f"{_number(a)} ({_number(b)}, {_number(c)})" for a, b, c in known[["estimate", "2.5%", "97.5%"]].to_numpy()],
        known.index,
    )
    methods, parameters = (table.index.unique(level) for level in (0, 1))
    wide = cells.unstack(0).reindex(index=parameters, columns=methods).rename_axis(columns=None).astype(object)
    wide.loc["subjects"] = table["subjects"].groupby(level=0).first().map("{:,}".format)
    modelled, measures = wide.iloc[:, :3].dropna(how="all"), wide.iloc[:, 3:]
    parts = [
        _text("The outcome's coefficients with 95% intervals. Two-stage fits treat noisy estimates as exact."),
        _table(modelled),
    ]
    if len(measures.columns):
        rows = {}
        for name, column in measures.items():
            own = column[column.index.str.startswith((f"{name}{PER_SD}", f"mean{PER_SD}", "subjects"))]
            rows[name] = own.set_axis(
                own.index.str.replace(f"{name},", "the measure,").str.replace("mean,", "the mean,")
            )
        parts += [
            _text("The usual summaries of variability, each adjusted for the subject's mean and the covariates."),
            _table(pd.DataFrame(rows)),
        ]
    return parts


def _data(fit: Analysed, withheld: Withheld, labels: Mapping[str, str] | None) -> list[str]:
    encoding, individuals, rows = fit.result.blueprint.encoding, withheld.individuals, printing.data_rows(fit.result)
    for prefix, data in withheld.data.items():
        if not individuals:
            rows.pop(f"{prefix}knots of the baseline", None)  # each is close to one subject's time
        if withheld.has_rare_class(prefix):
            rows[f"{prefix}outcome"] = f"of {data.with_outcome:,} subjects; a class has under {LEAST_CELL}"
    parts = [_heading("Data"), _table(pd.Series(rows).to_frame(), "words", header=False)]
    if ordered := stand_in(encoding.markers[0]):
        parts.append(_text(f"The model has no `time`, so this page shows {ordered}."))
    if fit.has_data and encoding.outcomes:
        label = Names(encoding, labels).of
        table = table_one(
            encoding, fit.cohort, outcome_groups(encoding, fit.cohort, label), pd.DataFrame(), not individuals
        )
        parts += [
            _text("By outcome. Each subject counts once, with the mean of its visits."),
            _table(table.rename(index=label, level=0)),
        ]
    for names in _each_marker(fit, labels) if fit.has_data else []:
        cohort = names.cohort(fit.cohort)
        wave = waves(cohort.tables, names.encoding)
        table = describe(names.encoding, cohort, wave, pd.DataFrame(), None, not individuals, encoding.outcomes)
        parts += [
            _text(f"The visits of {names.marker}."),
            _table(table.rename(index=names.of, level=0)),
            _text(without_wave(names.encoding, wave), "note"),
        ]
        if table.columns.isin(wave.cat.categories).any():
            figure = draw_missingness(names, cohort, wave, 1 if individuals else LEAST_CELL)
            parts.append(_image(figure, "Patterns of missing visits"))
        if individuals:
            parts.append(_image(draw_spaghetti(names, fit.cohort, 10, 0), "Some subjects' markers"))
    return parts


def _subjects(fit: Analysed, individuals: bool, labels: Mapping[str, str] | None) -> list[str]:
    if not fit.result.blueprint.joint.layout.names:
        return []
    parts = [
        _heading("The subjects' own effects"),
        _text(
            "Posterior means, which vary less than the true effects do."
            + f" The extremes, and bars of under {LEAST_CELL} subjects, are left out." * (not individuals)
        ),
        _image(plots.subject_effects(fit, tails=individuals, labels=labels), "Histograms of the subjects' effects"),
    ]
    for prefix in fit.result.markers if individuals else []:
        parts.append(_image(plots.fitted(fit, marker=prefix[:-1], labels=labels), "Observed and fitted markers"))
    return parts


def _checks(fit: Analysed, withheld: Withheld, labels: Mapping[str, str] | None) -> list[str]:
    table = withheld.all_checks(fit.all_checks())
    verdicts = table["passed"].map({True: "passed", False: "FAILED"}).fillna("not checked")
    return [
        _heading("Checks"),
        _text(
            "The data beside replicates from the fitted model. The p-value is the share of replicates above the data. "
            "A marker's check fails only if the gap is also large enough to matter."
        ),
        _image(plots.checks(fit, individuals=withheld.individuals, labels=labels), "Predictive checks"),
        _table(table.assign(passed=verdicts).rename(columns={"passed": "", "note": " "}), "checks"),
    ]
