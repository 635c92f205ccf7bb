"""The `jvtorch` command."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jvtorch.cli.console import console, say
from jvtorch.errors import InputError, PriorWarning, Stopped, require_known
from jvtorch.storage.files import write_text
from jvtorch.version import __version__
lazy from jvtorch import examples, studies
lazy from jvtorch.analysis.variability import variability_terms
lazy from jvtorch.cli import results_folder
lazy from jvtorch.cli.config import read_config, read_data, read_design
lazy from jvtorch.fitting.options import Options
lazy from jvtorch.integrals.shards import launched
lazy from jvtorch.model import JointModel
lazy from jvtorch.runtime.devices import isolated

DONE, BAD_INPUT, NOT_CONVERGED, STOPPED = 0, 2, 3, 4


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jvtorch",
        description="Does how much a marker fluctuates within a person predict a later outcome?",
        epilog="Exit status: 0 done, 2 bad input, 3 not converged, 4 stopped and resumable.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    fit = commands.add_parser("fit", help="fit the model of a config; the same command resumes it")
    fit.add_argument("config", type=_path, help="a TOML file with [data], [model] and [fit]")
    fit.add_argument("--out", type=_path, required=True, metavar="DIR", help="the folder for the results")
    fit.add_argument("--data", type=_path, metavar="FILE", help="the visits, in place of the config's path")
    fit.add_argument("--method", help="hmc (the default), svi or ml")
    fit.add_argument("--seed", type=int)
    fit.add_argument("--device", help="auto (the default), cpu or cuda")
    fit.add_argument("--draws", type=int, help="draws per chain; more than before extends a finished run")
    fit.add_argument("--max-time", type=float, metavar="SECONDS", help="save and stop after this long")
    fit.add_argument("--robustness", action="store_true", help="refit under each rival explanation, for the report")
    fit.add_argument("--quiet", action="store_true", help="show no progress")
    fit.set_defaults(command=_fit)

    study = commands.add_parser(
        "study", help="bias, coverage and power over simulated cohorts; the same command resumes it"
    )
    study.add_argument("config", type=_path, help="a TOML file with [model], [values], [design], [study] and [fit]")
    study.add_argument(
        "--out", type=_path, metavar="DIR", help="the folder for the results (out/ and the config's name)"
    )
    study.add_argument("--replicates", type=int)
    study.add_argument("--workers", type=int, help="processes (one per core)")
    study.add_argument("--quiet", action="store_true", help="show no progress")
    study.set_defaults(command=_study)

    example = commands.add_parser("example", help="write a simulated cohort as CSV")
    example.add_argument("name", choices=["hrs_like", "paper_simulation", "pbc_like", "diary"])
    example.add_argument("--out", type=_path, required=True, metavar="FILE")
    example.add_argument("--subjects", type=int)
    example.add_argument("--seed", type=int, default=0)
    example.set_defaults(command=_example)
    return parser


def _fit(arguments: argparse.Namespace) -> int:
    if "WORLD_SIZE" not in os.environ:
        return _lead_fit(arguments)
    with isolated(), launched() as leads:
        return _lead_fit(arguments) if leads else DONE


def _lead_fit(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config, ("data", "model", "fit", "report"))
    require_known("key in [report]:", config["report"], ("individuals", "labels"))
    if not isinstance(config["report"].get("individuals", False), bool) or not isinstance(
        config["report"].get("labels", {}), dict
    ):
        raise InputError("In [report], `individuals` is true or false, and `labels` a table of names.")
    if "checkpoint" in config["fit"]:
        raise InputError("The command keeps its checkpoint in --out. Leave `checkpoint` out of [fit].")
    given = {name: getattr(arguments, name) for name in ("method", "seed", "device", "draws", "max_time")}
    options = config["fit"] | {name: value for name, value in given.items() if value is not None}
    options["progress"] = not arguments.quiet and options.get("progress", True)
    out, method = arguments.out, Options(method=options.get("method", "hmc")).method
    options["checkpoint"] = out / results_folder.CHECKPOINTS[method]
    Options.from_mapping(options)
    inputs = [*_inputs(arguments.config, config["data"]), *filter(None, [arguments.data])]
    results_folder.require_apart(inputs, [out / name for name in results_folder.FILES])
    visits, subjects = read_data(config["data"], arguments.config.parent, arguments.data)
    model = JointModel(**config["model"])
    if arguments.robustness and not variability_terms(model.specification):
        raise InputError("--robustness needs a variability term in the outcome, such as sd or log_variance.")
    with results_folder.claimed(out, model.specification, visits, subjects):
        with warnings.catch_warnings(action="ignore", category=PriorWarning):  # printed with the fit
            fit = model.fit(visits, subjects, **options)
        print(fit)
        if arguments.robustness and fit.converged:
            shared = {name: options[name] for name in ("device", "compile", "progress") if name in options}
            config["report"]["robustness"] = fit.robustness(checkpoint=out / results_folder.REFITS, **shared)
            print(f"\n{config['report']['robustness']}")
        results_folder.write_results(out, fit, config["report"])
    print(f"\nWrote summary.csv, fit.jvt and report.html in {out}.")
    return DONE if fit.converged else NOT_CONVERGED


def _inputs(config: Path, section: dict[str, Any]) -> list[Path]:
    """A config, and the files that its [data] or [design] names."""
    subjects = section.get("subjects")
    named = [section.get("path"), subjects.get("path") if isinstance(subjects, dict) else subjects]
    return [config, *(config.parent / _path(name) for name in named if isinstance(name, str))]


def _study(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config, ("model", "values", "design", "study", "fit"))
    require_known("key in [study]:", config["study"], ("subjects", "replicates", "seed", "workers", "two_stage"))
    if misplaced := {"seed", "progress"} & set(config["fit"]):
        raise InputError(f"A study sets each fit's {misplaced.pop()} itself. Leave it out of [fit].")
    Options.for_refits(config["fit"])
    if "path" not in config["design"] and "subjects" not in config["study"]:
        raise InputError("[study] needs `subjects`: the size of each cohort, or a list of sizes.")
    model, out = JointModel(**config["model"]), arguments.out or Path("out") / arguments.config.stem
    results_folder.require_apart(_inputs(arguments.config, config["design"]), studies.study_files(out))
    design = read_design(config["design"], model.specification, arguments.config.parent)
    given = {name: value for name in ("replicates", "workers") if (value := getattr(arguments, name)) is not None}
    table = studies.study(
        model, config["values"], design, out, progress=not arguments.quiet, **config["study"] | given, **config["fit"]
    )
    write_text(out / studies.TABLE, table.to_csv(lineterminator="\n"))
    print(table.to_string(float_format="{:.3f}".format, na_rep=""), f"\nWrote study.csv in {out}.", sep="\n")
    if failed := table["not_converged"].groupby(level="subjects").max().sum():
        say("warning", f"{failed} of the fits did not converge; they are included.")
    return NOT_CONVERGED if failed else DONE


def _example(arguments: argparse.Namespace) -> int:
    out = arguments.out.resolve()
    of_a_fit = out.name in results_folder.FILES and results_folder.saved_runs(out.parent)
    of_a_study = out in studies.study_files(out.parent) and (out.parent / studies.IDENTITY).exists()
    if of_a_fit or of_a_study:
        raise InputError(f"{arguments.out} is among the results of a fit or a study. Choose another --out.")
    size = {} if arguments.subjects is None else {"subjects": arguments.subjects}
    cohort = getattr(examples, arguments.name)(seed=arguments.seed, **size)
    write_text(arguments.out, cohort.to_csv(index=False, lineterminator="\n"))
    return DONE


@console()
def main(words: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(words)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(arguments.command(arguments))
    except (InputError, OSError) as error:
        say("error", error)
        return BAD_INPUT
    except Stopped, KeyboardInterrupt:
        print("\njvtorch: stopped. The same command resumes the run.", file=sys.stderr)
        return STOPPED
    finally:
        signal.signal(signal.SIGTERM, previous)
