"""Read data files, and turn wide tables long."""

import io
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import duckdb
lazy import pyreadstat

from jvtorch.data.files.cells import convert
from jvtorch.data.files.codes import Doubts, MissingCodes, apply_labels, likely_id
from jvtorch.errors import DataWarning, InputError, require_known
from jvtorch.values.columns import label

TEXT_OPTIONS = ("delimiter", "decimal", "encoding", "skip")
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".tab", ".dat"), TEXT_OPTIONS),
    ".xlsx": ("sheet", "skip", "decimal"),
    ".parquet": (),
    ".dta": ("labels",),
    ".sav": ("encoding", "labels"),
    ".sas7bdat": ("encoding",),
    ".xpt": ("encoding",),
}
OPTION_TYPES: dict[str, Any] = dict.fromkeys(("delimiter", "decimal", "encoding", "subject"), str) | {
    "skip": int,
    "missing": list | tuple | Mapping,
    "sheet": str | int,
    "labels": bool,
}
QUOTED_FIELD = r'(?<![^\t;,| \n])"(?:""|\\"|[^"])*"'
LAYOUT_ADVICE = (
    "If a title stands above the header, give `skip`, the number of lines to pass over. Otherwise see that every row "
    "has as many fields as the header, or give the `delimiter`."
)


def read(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """Read CSV, TSV, xlsx, Parquet, Stata, SAS or SPSS, by the file's ending.

    Parameters
    ----------
    missing
        More spellings, codes or value labels of a missing value: `[-99, "refused"]` for every column, or
        `{"smoking": [9]}` by column.
    subject
        The column of ids, in which a `missing` of 99 spares subject 99. Worked out if not given.
    decimal
        `","` or `"."`. Once it is given, the other mark may separate thousands.
    delimiter
        For text files; worked out if not given.
    encoding
        UTF-8 unless given, such as `"cp1252"` or `"utf-16"`.
    skip
        The number of lines above the header.
    sheet
        A workbook's sheet, by name or from 0.
    labels
        False for Stata's and SPSS's codes in place of their value labels.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    _check_options(file.suffix.lower(), options)
    missing, doubts = MissingCodes(options.get("missing", [])), defaultdict[str, list[str]](list)
    columns, labels = _read_columns(file, options, missing, doubts)
    names = [column.name for column in columns]
    if isinstance(missing.given, Mapping):
        require_known("column in `missing`:", missing.given, names)
    if subject := options.get("subject"):
        require_known("subject column", [subject], names)
    if missing.given:
        subject = subject or likely_id(columns)
        columns = [missing.blank(column, column.name in (subject, ""), doubts) for column in columns]
    columns = [missing.blank_labelled(column, labels.get(column.name, {})) for column in columns]
    if options.get("labels", True):
        columns = [apply_labels(column, labels.get(column.name, {}), doubts) for column in columns]
    for doubt, places in doubts.items():
        if places:
            warnings.warn(f"In {file.name}, {'; '.join(places)}. {doubt}", DataWarning, stacklevel=2)
    return pd.concat(columns, axis=1).dropna(how="all").reset_index(drop=True)


def _check_options(kind: str, options: Mapping[str, Any]) -> None:
    require_known("file ending", [kind], FORMATS)
    require_known(f"option for a {kind} file:", options, [*FORMATS[kind], "missing", "subject"])
    for name, value in options.items():
        if (
            not isinstance(value, OPTION_TYPES[name])
            or (name == "decimal" and value not in (".", ","))
            or (name == "skip" and value < 0)
            or (isinstance(value, Mapping) and not all(isinstance(each, list | tuple) for each in value.values()))
        ):
            raise InputError(f"The reader's `{name}` cannot be {value!r}. See help(jv.read).")


def _read_columns(
    file: Path, options: Mapping[str, Any], missing: MissingCodes, doubts: Doubts
) -> tuple[list[pd.Series], Mapping[Any, Mapping[Any, str]]]:
    """A file's columns, and the value labels of those that have some."""
    kind = file.suffix.lower()
    try:
        if kind == ".xlsx":
            cells, delimiter = _read_workbook(file, options), None
        elif FORMATS[kind] is TEXT_OPTIONS:
            cells, delimiter = _read_text(file, options)
        else:
            table, labels = _read_typed(file, kind, options)
            return [column for _, column in table.items()], labels
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file} is not {options.get('encoding', 'UTF-8')} text ({error}). Give its `encoding`: 'cp1252' for "
            "Excel's plain CSV in the West, 'utf-16' for its Unicode text."
        ) from None
    except Exception as error:  # each library has errors of its own for a broken file
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}") from None
    return convert(_with_header(cells, file), missing, options.get("decimal"), delimiter, doubts), {}


def _read_text(file: Path, options: Mapping[str, Any]) -> tuple[pd.DataFrame, str]:
    """Every cell as text, the header's too, and the delimiter."""
    text = file.read_text(options.get("encoding", "utf-8")).removeprefix("\ufeff")
    text = re.sub(r"\n +(?=\n|\Z)", "\n", text)  # a line of spaces is a blank line
    text = text.split("\n", options.get("skip", 0))[-1].lstrip("\n")
    delimiter, has_row_names = _layout(text, options.get("delimiter"))
    # No line is skipped or taken as a comment, so the sniffer decides only how quotes are escaped.
    settings: dict[str, Any] = {"header": False, "all_varchar": True, "skiprows": 0, "comment": "", "quotechar": '"'}
    source = io.BytesIO((delimiter * has_row_names + text).encode())
    try:
        with duckdb.connect() as connection:
            cells = connection.read_csv(source, delimiter=delimiter, **settings).df()
    except duckdb.InvalidInputException as error:
        line = re.search(r"Original Line: (.{,80})", str(error))
        raise InputError(
            f"The lines of {file} do not form a table{f', as at {line[1]!r}' if line else ''}. {LAYOUT_ADVICE}"
        ) from None
    if has_row_names and (not cells.iloc[:, 0].is_unique or cells.iloc[1:, -1].isna().all()):
        raise InputError(f"The rows of {file} have one field more than its header. {LAYOUT_ADVICE}")
    return cells, delimiter


def _layout(text: str, delimiter: str | None) -> tuple[str, bool]:
    """The delimiter, and whether the header lacks a field for row names, as from R's `write.table`."""
    lines = re.findall(r".+", re.sub(QUOTED_FIELD, '"', text[:100_000]))[:2] or [""]
    header, row = lines[0], lines[-1]
    marks = [delimiter] if delimiter else [mark for mark in "\t;,|" if mark in header] or [" "]
    # A name may hold another of the marks, as in "weight, kg".
    mark = max(marks, key=lambda each: (header.count(each) == row.count(each), header.count(each)))
    is_from_r = row.startswith('"') or mark in "\t "
    return mark, is_from_r and row.count(mark) == header.count(mark) + 1 > 1


def _read_workbook(file: Path, options: Mapping[str, Any]) -> pd.DataFrame:
    """The cells of a sheet. A cell merged over several rows gives its value to each."""
    with pd.ExcelFile(file, "openpyxl", engine_kwargs={"read_only": False}) as workbook:  # read-only hides merging
        chosen = [options["sheet"]] if "sheet" in options else None
        sheets = pd.read_excel(workbook, chosen, header=None, dtype=object, keep_default_na=False)
        filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
        if len(filled) != 1:
            raise InputError(f"{file} has {len(filled)} sheets with data {list(filled)}. Choose one with `sheet`.")
        name, sheet = filled.popitem()
        merged = (workbook.book[name] if isinstance(name, str) else workbook.book.worksheets[name]).merged_cells
    cells = sheet.to_numpy(copy=True)
    for area in merged.ranges:
        block = cells[area.min_row - 1 : area.max_row, area.min_col - 1 : area.min_col]
        block[:] = block[:1]
    return pd.DataFrame(cells[options.get("skip", 0) :], dtype=object)


def _read_typed(
    file: Path, kind: str, options: Mapping[str, Any]
) -> tuple[pd.DataFrame, Mapping[Any, Mapping[Any, str]]]:
    """A table without the values that the file itself declares missing, and its value labels."""
    if kind == ".parquet":
        table = pd.read_parquet(file)
        return table.reset_index(drop=not any(table.index.names)), {}
    if kind == ".dta":  # pandas knows more of Stata's date formats, but does not tell which column has which labels
        metadata = pyreadstat.read_dta(file, metadataonly=True)[1]
        return pd.read_stata(file, convert_categoricals=False), metadata.variable_value_labels
    reader = {".sav": pyreadstat.read_sav, ".sas7bdat": pyreadstat.read_sas7bdat, ".xpt": pyreadstat.read_xport}[kind]
    table, metadata = reader(file, encoding=options.get("encoding"))
    return table, metadata.variable_value_labels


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
            f"The first line of {file} is not a header with a name for each column: it reads {shown}. {LAYOUT_ADVICE}"
        )
    return cells.iloc[rows[0] + 1 :, used].set_axis(names, axis=1)


def from_wide(
    table: pd.DataFrame,
    columns: Mapping[str, Sequence[Hashable]],
    time: str = "wave",
    times: Sequence[Any] | None = None,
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
    # A pivot names a column 0, and a file names it "0".
    known = {key: name for name in table.columns for key in (label(name), name)} | {"": None, None: None}
    columns = {
        long: [known.get(name, known.get(label(name), name)) for name in names] for long, names in columns.items()
    }
    wide = [name for names in columns.values() for name in names if name is not None]
    require_known("column", wide, table.columns)
    times = range(len(next(iter(columns.values())))) if times is None else times
    if any(len(names) != len(times) for names in columns.values()):
        raise InputError(f"Each list in `columns` needs one name per wave, and there are {len(times)} waves.")
    if len(set(wide)) < len(wide):
        raise InputError(f"`columns` lists {max(wide, key=wide.count)!r} more than once.")
    repeated = table.drop(columns=wide).reset_index(drop=not any(table.index.names))
    if clashes := [name for name in [time, *columns] if name in repeated.columns] + [time] * (time in columns):
        raise InputError(f"The long table would have two columns named {clashes[0]!r}. Choose another name.")
    rows = np.repeat(np.arange(len(table)), len(times))
    waves = np.tile(np.arange(len(times)), len(table))
    long = {time: pd.Series(list(times)).array[waves]}
    for name, names in columns.items():
        stacked = _stack([table[each] for each in names if each is not None])
        starts = np.cumsum([each is not None for each in names]) - 1
        is_measured = np.array([each is not None for each in names])[waves]
        long[name] = stacked.array.take(np.where(is_measured, starts[waves] * len(table) + rows, -1), allow_fill=True)
    return repeated.iloc[rows].reset_index(drop=True).assign(**long)


def _stack(parts: list[pd.Series]) -> pd.Series:
    """One column below another. Levels keep their order if some wave has them all."""
    if not parts:
        return pd.Series(dtype=float)
    stacked = pd.concat(parts)
    kinds = [part.dtype for part in parts if isinstance(part.dtype, pd.CategoricalDtype)]
    whole = [kind for kind in kinds if stacked.dropna().isin(kind.categories).all()]
    return stacked.astype(whole[0]) if whole else stacked
