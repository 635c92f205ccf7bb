"""Simulation studies: bias, coverage and power over replicates, in parallel and resumable."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from jvtorch.analysis.table import Table
from jvtorch.data.composite_tables import as_the_data_need
from jvtorch.data.frames import indexed_columns
from jvtorch.errors import InputError
from jvtorch.fitting.compiling import COMPILE_FROM
from jvtorch.fitting.options import MOST_SEED, Options, require_count
from jvtorch.formulas.composite import Composite
from jvtorch.formulas.latent import is_latent_factor, knot_setting
from jvtorch.model import JointModel
from jvtorch.runtime.devices import default_workers
from jvtorch.storage.files import write_text
from jvtorch.storage.resuming import exclusive, model_settings

TABLE, IDENTITY, REPLICATES = "study.csv", "study.json", "replicates"
MOST_REPLICATES = 100_000  # over all sizes
LEAST_COMPILED = 750  # subjects: a study waits for its kernel
LEARNED_TRANSFORMS = ("center", "scale", "poly", "bs", "cr", "cc")
NEVER_ZERO = (
    r"(\w+\.)?(random_sd.*|residual_corr|outcome_sd|outcome_dispersion|marker_(df|stray.*)|transform.*"
    r"|baseline.*\[shape\d?\])"
)


@dataclass(frozen=True)
class _Plan:
    arguments: dict[str, Any]
    values: dict[str, float]
    design: pd.DataFrame
    options: dict[str, Any]
    two_stage: bool
    seed: int

    def identity(self) -> dict[str, str]:
        """All that decides a replicate's result."""
        design = hashlib.sha256(pd.DataFrame(self.design).to_csv(index=False).encode()).hexdigest()
        parts = model_settings(JointModel(**self.arguments).specification) | {"design": design, "seed": self.seed}
        parts |= {f"value of {name}": float(value) for name, value in self.values.items()}
        parts |= {f"fit option {name}": value for name, value in self.options.items()} | {"two_stage": self.two_stage}
        return {name: str(value) for name, value in parts.items()}


def study(
    model: JointModel,
    values: Mapping[str, float],
    design: pd.DataFrame,
    out: str | os.PathLike[str],
    *,
    subjects: int | Sequence[int] | None = None,
    replicates: int = 100,
    seed: int = 0,
    workers: int | None = None,
    two_stage: bool = True,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Simulate and refit a model many times. Returns bias, RMSE, coverage and power by size, method and parameter.

    Each replicate draws `subjects` at random from those of `design`, a frame of ids, times and covariates, and
    simulates them at `values`. Several sizes make a power calculation. Each finished replicate is kept in the
    folder `out`, so the same call resumes, and more replicates or sizes extend. `options` are those of `fit`.
    With more than one of `workers` (a process per core by default, or one on a GPU), a script needs a `__main__` guard.
    """
    design = indexed_columns(design, "design", model.specification.subject)
    sizes = [design[model.specification.subject].nunique()] if subjects is None else np.atleast_1d(subjects).tolist()
    cores, settings = os.process_cpu_count() or 1, Options.for_refits(options)
    workers = default_workers(settings.device) if workers is None else workers
    require_count("workers", workers)
    require_count("seed", seed, 0, MOST_SEED)
    if not sizes:
        raise InputError("`subjects` is the size of each cohort, or a list of one or more sizes.")
    for size in sizes:
        require_count("subjects", size, 2)
    require_count("replicates", replicates, 1, MOST_REPLICATES // len(sizes))
    _require_fixed_meaning(model)
    model.simulate(design, values, seed=0)
    fitted = as_the_data_need(model.specification, design, None)
    plan = _Plan(
        model.specification.arguments(),
        dict(values),
        design,
        options,
        two_stage and bool(fitted.outcomes) and not isinstance(fitted, Composite),
        seed,
    )

    folder = Path(out).expanduser()
    paths = {
        (size, number): folder / REPLICATES / f"{size}-{number}.json" for size in sizes for number in range(replicates)
    }
    with exclusive(folder / IDENTITY):
        _claim(folder, plan.identity())
        _run_missing(plan, paths, min(workers, cores), progress)
        records = {key: json.loads(path.read_bytes()) for key, path in paths.items()}
    return _summarise(records, plan.values)


def study_files(folder: Path) -> list[Path]:
    """The files that a folder holds under the names that a study writes."""
    named = [folder / IDENTITY, folder / TABLE, *(folder / REPLICATES).glob("*-*.json")]
    return [path for path in named if path.exists()]


def _require_fixed_meaning(model: JointModel) -> None:
    """A term that learns from its data would mean something else in every replicate."""
    markers, outcomes = model.specification.markers.values(), model.specification.outcomes.values()
    terms = [term for each in markers for term in (*each.marker_terms, *each.random_terms, *each.spread_terms)]
    for term in terms + [term for each in outcomes for term in each.outcome_terms]:
        for factor in term:
            learns = any(f"{name}(" in factor.text.replace("rcs(", "") for name in LEARNED_TRANSFORMS)
            if learns or (factor.function == "rcs" and isinstance(knot_setting(factor), int)):
                advice = (
                    "Give its knots."
                    if is_latent_factor(factor)
                    else "Use I(), rcs() with knots, or a column of the design."
                )
                raise InputError(
                    f"{factor.text} depends on the data, so its coefficients have no one true value. {advice}"
                )


def _claim(folder: Path, identity: dict[str, str]) -> None:
    path = folder / IDENTITY
    if not path.exists():
        if found := study_files(folder):
            raise InputError(f"There is no {path} to show which study {found[0]} belongs to. Choose another folder.")
        return write_text(path, json.dumps(identity, indent=1))
    try:
        saved = dict(json.loads(path.read_text()))
    except ValueError, TypeError:
        raise InputError(f"{path} is damaged, or is not a study's. Choose another folder.") from None
    if changed := [name for name in saved | identity if saved.get(name) != identity.get(name)]:
        raise InputError(f"{path.parent} holds a study with another {', '.join(changed)}. Choose another folder.")


def _is_whole(path: Path) -> bool:
    """Whether a file holds all that `_replicate` writes."""
    try:
        match json.loads(path.read_bytes()):
            case {"error": str()}:
                return True
            case {"converged": bool(), "rows": [_, *_] as rows}:
                return all(list(map(type, row)) == [str, str, float, float, float] for row in rows)
    except ValueError, TypeError:
        pass
    return False


def _run_missing(plan: _Plan, paths: dict[tuple[int, int], Path], workers: int, progress: bool) -> None:
    missing = [key for key, path in paths.items() if not (path.exists() and _is_whole(path))]
    if damaged := [paths[key] for key in missing if paths[key].exists()]:
        message = f"Damaged replicates are fitted again, from their own seeds: {len(damaged)}, the first {damaged[0]}."
        warnings.warn(message, stacklevel=3)
    with tqdm(desc="replicates", total=len(paths), initial=len(paths) - len(missing), disable=not progress) as bar:
        if min(workers, len(missing)) <= 1:
            for key in missing:
                _replicate(plan, *key, paths[key])
                bar.update()
            return
        pool = ProcessPoolExecutor(min(workers, len(missing)), multiprocessing.get_context("spawn"), _start_worker)
        try:
            for future in as_completed([pool.submit(_replicate, plan, *key, paths[key]) for key in missing]):
                future.result()
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def _replicate(plan: _Plan, size: int, number: int, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # the table counts the fits that failed
        write_text(path, json.dumps(_simulate_and_fit(plan, size, number)))


def _simulate_and_fit(plan: _Plan, size: int, number: int) -> dict[str, Any]:
    model, random = JointModel(**plan.arguments), np.random.default_rng([plan.seed, size, number])
    subject = model.specification.subject
    rows = list(plan.design.groupby(subject).indices.values())
    chosen = [rows[index] for index in random.integers(len(rows), size=size)]
    design = plan.design.iloc[np.concatenate(chosen)].assign(
        **{subject: np.repeat(np.arange(size), list(map(len, chosen)))}
    )
    try:
        visits = model.simulate(design.reset_index(drop=True), plan.values, seed=int(random.integers(2**32)))
        # Many fits repay compiling, and no replicate may depend on what is cached.
        compile_from = max(LEAST_COMPILED, COMPILE_FROM[plan.options.get("method", Options.method)])
        options: dict[str, Any] = {"compile": compile_from} | plan.options
        fit = model.fit(visits, seed=int(random.integers(2**32)), progress=False, **options)
        tables = {"joint": fit.summary().rename(columns={"mean": "estimate"})}
        if plan.two_stage:
            with warnings.catch_warnings(action="ignore"):
                simpler = model.two_stage(visits)
            tables |= {
                method: simpler.loc[method]
                for method in ("least squares", "empirical Bayes")
                if method in simpler.index
            }
        table = pd.concat(tables)[["estimate", "2.5%", "97.5%"]].astype(float).reset_index()
        return {"converged": fit.converged, "rows": table.to_numpy().tolist()}
    except InputError as error:  # a small cohort may lack an outcome class or a level
        return {"error": str(error)}


def _summarise(records: dict[tuple[int, int], dict[str, Any]], values: dict[str, float]) -> pd.DataFrame:
    errors = [record["error"] for record in records.values() if "error" in record]
    if len(errors) == len(records):
        raise InputError(f"No replicate could be fitted: {errors[0]}")
    if errors:
        warnings.warn(
            f"{len(errors)} replicates could not be fitted and are left out. The first: {errors[0]}", stacklevel=3
        )
    rows = pd.DataFrame(
        [(size, *row, record["converged"]) for (size, _), record in records.items() for row in record.get("rows", [])],
        columns=["subjects", "method", "parameter", "estimate", "low", "high", "converged"],
    ).dropna()
    truth = rows["parameter"].str.replace(r"(baseline.*)\[shape\d\]$", r"\1[shape]", regex=True).map(values).fillna(0.0)
    measures = pd.DataFrame(
        {
            "truth": truth,
            "bias": rows["estimate"] - truth,
            "rmse": (rows["estimate"] - truth) ** 2,
            "coverage": truth.between(rows["low"], rows["high"]),
            "power": ((rows["low"] > 0) | (rows["high"] < 0))
            .astype(float)
            .mask(rows["parameter"].str.fullmatch(NEVER_ZERO)),
        }
    )
    keys = [rows[name] for name in ("subjects", "method", "parameter")]
    table = measures.groupby(keys, sort=False).mean()
    table["rmse"] **= 0.5
    table["replicates"] = measures.groupby(keys, sort=False).size()
    table["not_converged"] = (~rows["converged"] & (rows["method"] == "joint")).groupby(keys, sort=False).sum()
    return Table(table)
