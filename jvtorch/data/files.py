"""Read data files, and turn wide tables long."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import duckdb
lazy import pyreadstat

from jvtorch.data.columns import MISSING_TEXT, label
from jvtorch.errors import InputError, require_known

TEXT_OPTIONS = ("delimiter", "decimal", "encoding", "skip", "missing")
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".tab", ".dat"), TEXT_OPTIONS),
    ".xlsx": ("sheet", "skip", "decimal", "missing"),
    ".parquet": ("missing",),
    ".dta": ("missing",),
    ".sav": ("encoding", "missing"),
    ".sas7bdat": ("encoding", "missing"),
    ".xpt": ("encoding", "missing"),
}
OPTION_TYPES: dict[str, Any] = dict.fromkeys(TEXT_OPTIONS[:3], str) | {
    "skip": int,
    "missing": list | tuple,
    "sheet": str | int,
}


def read(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """Read CSV, TSV, xlsx, Parquet, Stata, SAS or SPSS, by the file's ending.

    Parameters
    ----------
    missing
        More spellings or codes of a missing value, such as `[-99, "refused"]`.
    decimal
        `","` for decimal commas.
    delimiter
        For text files; worked out if not given.
    encoding
        UTF-8 unless given, such as `"cp1252"` or `"utf-16"`.
    skip
        The number of lines above the header.
    sheet
        A workbook's sheet, by name or from 0.
    """
    file = Path(path).expanduser()
    kind = file.suffix.lower()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    require_known("file ending", [kind], FORMATS)
    require_known(f"option for a {kind} file:", options, FORMATS[kind])
    for name, value in options.items():
        if not isinstance(value, OPTION_TYPES[name]) or (name == "decimal" and value not in (".", ",")):
            raise InputError(f"The reader's `{name}` cannot be {value!r}. See help(jv.read).")
    try:
        table = _read_text(file, options) if FORMATS[kind] is TEXT_OPTIONS else _read_binary(file, kind, options)
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file} is not {options.get('encoding', 'UTF-8')} text ({error}). Give its `encoding`: 'cp1252' for "
            "Excel's plain CSV in the West, 'utf-16' for its Unicode text."
        ) from None
    except Exception as error:  # each library has errors of its own for a broken file
        reason = " ".join(str(error).split("Possible")[0].split("The search space")[0].split())
        raise InputError(f"Cannot read {file}: {reason}") from None
    missing = [label(code) for code in options.get("missing", [])]
    if FORMATS[kind] is TEXT_OPTIONS or kind == ".xlsx":
        table = _with_header(table, file)
        converted = [_convert(column, missing, options.get("decimal", ".")) for _, column in table.items()]
    else:
        converted = [
            column.mask(_Cells.of(column, missing).blank) if missing else column for _, column in table.items()
        ]
    return pd.concat(converted, axis=1).dropna(how="all").reset_index(drop=True)


def _read_text(file: Path, options: Mapping[str, Any]) -> pd.DataFrame:
    text = file.read_text(options.get("encoding", "utf-8")).removeprefix("\ufeff")
    text = re.sub(r"\n +(?=\n|\Z)", "\n", text)  # a line of spaces is a blank line
    # All cells come as text and no line is skipped or taken as a comment, so the sniffer decides only the dialect.
    settings = {
        "header": False,
        "all_varchar": True,
        "skiprows": options.get("skip", 0),
        "comment": "",
        "quotechar": '"',
    }
    if "delimiter" in options:
        settings["delimiter"] = options["delimiter"]
    with duckdb.connect() as connection:
        return connection.read_csv(io.BytesIO(text.encode()), **settings).df()


def _read_binary(file: Path, kind: str, options: Mapping[str, Any]) -> pd.DataFrame:
    if kind == ".parquet":
        table = pd.read_parquet(file)
        return table.reset_index(drop=not any(table.index.names))
    if kind == ".dta":
        return pd.read_stata(file)
    if kind == ".xlsx":
        settings = {"header": None, "dtype": object, "keep_default_na": False, "skiprows": options.get("skip", 0)}
        sheets = pd.read_excel(file, sheet_name=[options["sheet"]] if "sheet" in options else None, **settings)
        filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
        if len(filled) != 1:
            raise InputError(f"{file} has {len(filled)} sheets with data {list(filled)}. Choose one with `sheet`.")
        return filled.popitem()[1]
    reader = {".sav": pyreadstat.read_sav, ".sas7bdat": pyreadstat.read_sas7bdat, ".xpt": pyreadstat.read_xport}[kind]
    labels = {"apply_value_formats": True} if kind == ".sav" else {}
    return reader(str(file), encoding=options.get("encoding"), **labels)[0]


def _with_header(cells: pd.DataFrame, file: Path) -> pd.DataFrame:
    """Take the first row that has anything in it as the names, and make sure that it is a header."""
    filled = cells.notna() & (cells != "")
    rows, used = np.flatnonzero(filled.any(axis=1)), filled.any().to_numpy()
    if len(rows) == 0:
        raise InputError(f"{file} is empty.")
    names = [
        label(cell) if is_filled else ""
        for cell, is_filled in zip(cells.iloc[rows[0]], filled.iloc[rows[0]], strict=True)
    ]
    names = [name for name, is_used in zip(names, used, strict=True) if is_used]
    if len(names) == 1 or names.count("") > 1 or "" in names[1:]:  # R leaves the first name empty, above its row names
        shown = [name[:60] for name in names[:8]]
        raise InputError(
            f"The first line of {file} is not a header with a name for each column: it reads {shown}. If a title "
            "stands above the header, give `skip`, the number of lines to pass over. Otherwise see that every row "
            "has as many fields as the header, or give the `delimiter`."
        )
    return cells.iloc[rows[0] + 1 :, used].set_axis(names, axis=1)


class _Cells(NamedTuple):
    """A column as its distinct values."""

    codes: np.ndarray  # (rows,): -1 where missing
    text: pd.Series  # the values that are not missing, by code

    @classmethod
    def of(cls, column: pd.Series, missing: list[str], decimal: str = ".") -> _Cells:
        codes, values = pd.factorize(column)
        text = pd.Series([label(value) for value in values.tolist()], dtype=object)
        absent = text.isin([*MISSING_TEXT, *missing])
        if (numeric_codes := pd.to_numeric(pd.Series(missing), errors="coerce").dropna()).size:
            absent |= pd.to_numeric(text.str.replace(decimal, "."), errors="coerce").isin(numeric_codes)
        return cls(np.where(np.append(absent, True)[codes], -1, codes), text[~absent])

    @property
    def blank(self) -> np.ndarray:
        return self.codes < 0


def _convert(column: pd.Series, missing: list[str], decimal: str) -> pd.Series:
    """Blank out missing values. Text becomes numbers where that loses nothing, so the id 007 stays text."""
    cells = _Cells.of(column, missing, decimal)
    values = cells.text.astype("str")
    dotted = values.str.replace(decimal, ".").str.replace("−", "-")
    try:
        numbers = dotted.astype("float64[pyarrow]").astype(float)
    except ValueError:
        numbers = None
    if numbers is not None:
        # A workbook's true numbers have a point whatever its locale; only text can be ambiguous.
        if decimal == "," and (ambiguous := values[values.str.contains(".", regex=False) & values.isin(column)]).size:
            raise InputError(
                f"Column {column.name!r} has {ambiguous.iloc[0]!r}, but the decimal mark is a comma. "
                "Remove the thousands separators."
            )
        whole = dotted.str.fullmatch(r"[-+]?\d+")
        if (whole & dotted.str.fullmatch(r"0\d+|.{16,}")).any() or numbers.nunique() < dotted.nunique():
            values = dotted
        else:
            values = numbers.astype(int) if whole.all() and not cells.blank.any() else numbers
    return values.reindex(cells.codes).set_axis(column.index).rename(column.name)


def from_wide(
    table: pd.DataFrame, columns: Mapping[str, Sequence[str]], time: str = "wave", times: Sequence[Any] | None = None
) -> pd.DataFrame:
    """A row per visit from a row per subject.

    `columns` gives each long column its wide ones, wave by wave: `{"sbp": ["sbp1", "sbp2"]}`. An empty name
    marks a wave without that measurement. The new column `time` holds `times`, or 0, 1, 2, ...
    All other columns are repeated.
    """
    if (
        not isinstance(columns, Mapping)
        or not columns
        or not all(isinstance(each, list | tuple) for each in columns.values())
    ):
        raise InputError("`columns` gives each long column a list of its wide ones, as in {'sbp': ['sbp1', 'sbp2']}.")
    wide = [name for names in columns.values() for name in names if name]
    require_known("column", wide, table.columns)
    times = range(len(next(iter(columns.values())))) if times is None else times
    if any(len(names) != len(times) for names in columns.values()):
        raise InputError(f"Each list in `columns` needs one name per wave, and there are {len(times)} waves.")
    if len(set(wide)) < len(wide):
        raise InputError(f"`columns` lists {max(wide, key=wide.count)!r} more than once.")
    repeated = table.drop(columns=wide).reset_index(drop=not any(table.index.names))
    if clashes := [name for name in [time, *columns] if name in repeated.columns] + [time] * (time in columns):
        raise InputError(f"The long table would have two columns named {clashes[0]!r}. Choose another name.")
    waves = [
        repeated.assign(
            **{time: when},
            **{name: table[names[index]].array if names[index] else np.nan for name, names in columns.items()},
        )
        for index, when in enumerate(times)
    ]
    return pd.concat(waves).sort_index(kind="stable").reset_index(drop=True)
