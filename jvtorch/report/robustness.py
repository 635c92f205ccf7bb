"""The variability effect under each rival explanation."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jvtorch.analysis.contrasts import in_words
from jvtorch.analysis.robustness.refits import Refit
from jvtorch.analysis.robustness.verdicts import FAILED, HOLDS, REMOVES, WIDER, verdict
from jvtorch.analysis.spreadsheets import quoted
from jvtorch.analysis.variability import Effect
from jvtorch.data.composite import AnyEncoding
from jvtorch.report.answer import measure, names_of, on_scale
from jvtorch.report.forest import forest_rows
from jvtorch.report.names import Names
from jvtorch.report.style import BLUE, GREY, INK, ORANGE, name_axes, panels
from jvtorch.report.wording import listed, number, with_interval, wrapped

ORIGINAL, NO_EFFECT = "original", "no clear effect"
COLOURS = {ORIGINAL: INK, HOLDS: BLUE, REMOVES: ORANGE}


@dataclass(frozen=True, repr=False)
class Robustness:
    """What `Fit.robustness` gives. Printing it says whether the effect holds, and if not, what removes it."""

    encoding: AnyEncoding
    original: list[Effect]
    method: str
    refits: dict[str, Refit]

    def _rows(self, effect: Effect, names: Names) -> pd.DataFrame:
        rows = {ORIGINAL: [*on_scale(names, effect), ORIGINAL, self.method, ""]}
        for name, (effects, method, failure) in self.refits.items():
            own = next((each for each in effects if each[:2] == effect[:2] and each.level == effect.level), None)
            found = FAILED if own is None else verdict(effect, own) if effect.is_clear else NO_EFFECT
            found = "shows an effect" if own and found == NO_EFFECT and own.is_clear else found
            rows[name] = [*(on_scale(names, own) if own else [np.nan] * 3), found, method, failure]
        first = "ratio" if names.family.effect_scale.endswith("ratio") else "difference"
        columns = [first, "2.5%", "97.5%", "verdict", "method", "note"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="explanation"), columns)

    def _each(self, labels: Mapping[str, str] | None = None) -> list[tuple[Effect, Names, pd.DataFrame]]:
        named = [(effect, names_of(self.encoding, effect, labels)) for effect in self.original]
        return [(effect, names, self._rows(effect, names)) for effect, names in named]

    @property
    def table(self) -> pd.DataFrame:
        """The effect, as the 90th against the 10th percentile, in the original fit and under each explanation.

        `verdict` is "holds", "less certain", "removes it" or "failed". Several effects get an outer index.
        """
        tables = {f"{effect.term}: {measure(names, effect)}": rows for effect, names, rows in self._each()}
        return quoted(pd.concat(tables, names=["effect"]) if len(tables) > 1 else next(iter(tables.values())))

    @property
    def holds(self) -> bool:
        """Whether the original has a clear effect, no explanation removes one, and no refit failed."""
        verdicts = [set(rows["verdict"]) for effect, _, rows in self._each() if effect.is_clear]
        return bool(verdicts) and not any(each & {REMOVES, FAILED} for each in verdicts)

    def paragraph(self, labels: Mapping[str, str] | None = None) -> str:
        """The verdict in plain words."""
        return " ".join(_sentences(*each) for each in self._each(labels))

    def __repr__(self) -> str:
        return wrapped(self.paragraph())

    def plot(self, *, labels: Mapping[str, str] | None = None) -> Figure:
        """A forest plot of `table`."""
        parts = self._each(labels)
        figure, axes = panels(len(parts), columns=1, size=(8, 1.5 + 0.3 * len(self.refits)))
        for axis, (effect, names, rows) in zip(axes, parts, strict=True):
            name_axes(axis, title=f"Variability of {names.modelled}, 90th against 10th percentile")
            shown = [name + f" ({found})" * (found == REMOVES) for name, found in rows["verdict"].items()]
            colours = [COLOURS.get(found, GREY) for found in rows["verdict"]]
            forest_rows(axis, shown, rows.iloc[:, :3].to_numpy(), "ratio" in rows, measure(names, effect), colours)
        return figure


def _sentences(effect: Effect, names: Names, rows: pd.DataFrame) -> str:
    def those(found: str, with_numbers: bool = False) -> str:
        chosen = rows[rows["verdict"] == found].iloc[:, :3].iterrows()
        return listed([str(name) + f", with {with_interval(*row)}" * with_numbers for name, row in chosen])

    subject, rivals = f"The effect of variability in {names.modelled} on {names.outcome}", rows.iloc[1:, 0].dropna()
    original = (
        f"For the 90th against the 10th percentile, the {measure(names, effect)} is {with_interval(*rows.iloc[0, :3])}"
        + f" at {in_words(effect.held, names.of)}" * bool(effect.held)
        + "."
    )
    if not effect.is_clear:
        shown = those("shows an effect", True)
        text = f"{subject} is not clear to begin with. {original}"
        text += f" One appears under {shown}. Among so many refits, that may be chance." * bool(shown)
    elif removing := those(REMOVES, True):
        text = f"{subject} does not hold. {original} It is removed by {removing}."
    else:
        text = f"{subject} {'cannot be said to hold yet' if those(FAILED) else 'holds'}. {original}"
        if len(rivals):
            text += f" Under {len(rivals)} rival explanations it runs from {number(rivals.min())} to "
            text += f"{number(rivals.max())}, and none removes it."
        if wider := those(WIDER):
            text += f" Under {wider}, it is no longer clear, but it moves by no more than the wider interval allows."
    failures = rows.loc[rows["verdict"] == FAILED, "note"].items()
    return text + "".join(f" The refit with {name} failed, so that is not ruled out. {note}" for name, note in failures)
