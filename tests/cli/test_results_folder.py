import errno
import io
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest

import jvtorch as jv
from jvtorch import fit as fit_module
from jvtorch.cli.main import main
from jvtorch.errors import InputError
from jvtorch.fitting.options import Options
from jvtorch.storage.files import write_text

MODEL = '[model]\nsubject = "id"\nmarker = "y ~ t + sex"\ntime = "t"\nrandom_variance = false\n'
DATA = '[data]\npath = "visits.csv"\n'
STUDY = """
[model]
subject = "id"
marker = "y ~ 1"
time = "t"
random_variance = false
[values]
"mean[Intercept]" = 1
"log_variance[Intercept]" = 0
"random_sd[b0]" = 1
[design]
times = [0, 1, 2]
[study]
subjects = 30
replicates = 2
workers = 1
[fit]
method = "ml"
"""


@pytest.fixture
def run(small, tmp_path, monkeypatch):
    """Fit a config into out/, with a report that only names its method."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fit_module, "render", lambda fit, *rest: fit.result.run.method)
    small.replace({"sex": {"male": "≥male"}}).to_csv("visits.csv", index=False)

    def run(config=DATA + MODEL, method="ml", *more, name="config.toml"):
        Path(name).write_text(config)
        return main(["fit", name, "--out", "out", "--method", method, "--seed", "1", *more])

    return run


def contents(*names):
    paths = [Path("out", name) for name in names] or Path("out").rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file() and path.suffix != ".lock"}


def results():
    return contents("summary.csv", "fit.jvt", "report.html")


@pytest.mark.parametrize("kept", ["fit.jvt", "checkpoint-ml.jvt"])
def test_another_analysis_is_refused_whichever_file_shows_it(kept, run, capsys):
    assert run() == 0
    for name in {"fit.jvt", "checkpoint-ml.jvt"} - {kept}:
        Path("out", name).unlink()
    before = contents()
    assert run(DATA + MODEL.replace(" + sex", ""), "svi") == 2
    assert "its marker is 'y ~ t + sex', not 'y ~ t'" in capsys.readouterr().err
    pd.read_csv("visits.csv").eval("y = y + 1").to_csv("other.csv", index=False)
    assert run(DATA + MODEL, "hmc", "--data", "other.csv") == 2
    assert "differ in column 'y'" in capsys.readouterr().err
    assert main(["example", "paper_simulation", "--out", "out/summary.csv"]) == 2
    assert contents() == before


def test_methods_share_a_folder_and_replace_all_its_results(run, hurried):
    run()
    first = results()[Path("out/summary.csv")]
    Path("out/report.html").chmod(0o600)
    assert run(method="svi") in (0, 3)
    assert Path("out/report.html").read_text() == jv.load("out/fit.jvt").result.run.method == "svi"
    assert Path("out/report.html").stat().st_mode & 0o777 == 0o600
    assert "50%" in pd.read_csv("out/summary.csv")
    assert run() == 0
    assert Path("out/summary.csv").read_bytes() == first


def test_a_second_command_is_refused_while_the_first_fits(run, monkeypatch, capsys):
    fit, statuses = jv.JointModel.fit, []

    def interrupted(*arguments, **options):
        statuses.append(run(DATA + MODEL.replace(" + sex", ""), "svi"))
        return fit(*arguments, **options)

    monkeypatch.setattr(jv.JointModel, "fit", interrupted)
    assert (run(), statuses) == (0, [2])
    assert "Another running process" in capsys.readouterr().err


def test_a_failure_at_any_step_of_writing_keeps_all_the_old_results(run, monkeypatch, capsys):
    run()
    before, replace = results(), Path.replace
    for step in range(9):  # three files are written, three leave and three come
        calls = iter(range(99))

        def failing(source, target, calls=calls, step=step):
            if "checkpoint" not in source.name and next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", failing)
        assert run(DATA + MODEL, "ml", "--draws", "50") == 2
        assert "No space left on device. None was replaced" in capsys.readouterr().err
        assert results() == before
        assert not list(Path("out").glob("*.partial"))


@pytest.mark.parametrize("how", ["path", "--data", "subjects", "table", "symlink", "hardlink", "config", "unread"])
def test_a_file_of_the_users_is_not_overwritten(how, run, capsys):
    Path("out").mkdir()
    own = Path("visits.csv").copy("out/summary.csv")
    Path("symlink.csv").symlink_to(own)
    Path("hardlink.csv").hardlink_to(own)
    data = {
        "path": '[data]\npath = "out/../out/summary.csv"\n',
        "subjects": DATA + 'subjects = "out/summary.csv"\n',
        "table": DATA + 'subjects = { path = "out/summary.csv" }\n',
        "symlink": '[data]\npath = "symlink.csv"\n',
        "hardlink": '[data]\npath = "hardlink.csv"\n',
    }.get(how, DATA)
    more, name = ["--data", str(own)] * (how == "--data"), "out/report.html" if how == "config" else "config.toml"
    assert run(data + MODEL, "ml", *more, name=name) == 2
    assert ("no fit or checkpoint" if how == "unread" else "The input ") in capsys.readouterr().err
    assert own.read_bytes() == Path("visits.csv").read_bytes()
    assert Path(name).read_text() == data + MODEL


def test_a_folder_or_a_pipe_is_not_replaced(run):
    run()
    Path("out/report.html").unlink()
    write_text("out/report.html/notes.txt", "mine")
    assert run() == 2
    assert Path("out/report.html/notes.txt").read_text() == "mine"
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="not an ordinary file"):
        write_text("pipe", "text")


@pytest.mark.parametrize("kind", ["cp1252", "closed pipe", "absent"])
def test_no_console_loses_a_fit(kind, run, monkeypatch):
    def stream():
        if kind == "closed pipe":
            reader, writer = os.pipe()
            os.close(reader)
            return open(writer, "w")
        return io.TextIOWrapper(io.BytesIO(), "cp1252") if kind == "cp1252" else None

    monkeypatch.setattr(sys, "stdout", stream())
    monkeypatch.setattr(sys, "stderr", stream())
    assert run() == 0
    assert "≥male" in Path("out/summary.csv").read_text("utf-8")
    assert run(DATA + MODEL + 'random = "t t"') == 2
    if kind == "cp1252":
        assert rb"\u2265male" in sys.stdout.buffer.getvalue()


def test_a_closed_pipe_leaves_the_exit_status_alone():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert subprocess.call([sys.executable, "-m", "jvtorch", "--help"], stdout=pipe, stderr=pipe) == 0


def test_a_warning_is_one_line_without_its_source(run, monkeypatch, capsys):
    monkeypatch.setattr(jv.Fit, "report", lambda *rest: warnings.warn("Odd.\n  Look.", jv.DataWarning, stacklevel=1))
    assert run(DATA + MODEL, "ml", "--quiet") == 0
    assert capsys.readouterr().err == "jvtorch: warning: Odd. Look.\n"


def test_a_study_refits_damaged_replicates_and_adopts_no_strangers(run, capsys):
    Path("study.toml").write_text(STUDY)
    words, path = ["study", "study.toml", "--out", "out", "--quiet"], Path("out/replicates/30-1.json")
    assert main(words) == 0
    before, whole = contents(), path.read_bytes()
    assert main(words) == 0
    assert capsys.readouterr().err == ""
    for damage in (whole[:40], b"", b"\xff\0\0", b"{}", json.dumps({"converged": True, "rows": [["joint"]]}).encode()):
        path.write_bytes(damage)
        assert main(words) == 0
        assert f"the first {path}" in capsys.readouterr().err
        assert contents() == before
    Path("study.toml").write_text(STUDY.replace("times = [0, 1, 2]", 'path = "out/study.csv"'))
    assert main(words) == 2
    assert "The input out/study.csv" in capsys.readouterr().err
    Path("study.toml").write_text(STUDY.replace('b0]" = 1', 'b0]" = 2'))
    Path("out/study.json").unlink()
    Path("out/study.csv").unlink()
    assert main(words) == 2
    assert "to show which study" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"method": method, "draws": 10**7}, "`draws` .* to 100,000") for method in ("ml", "svi", "hmc")),
        ({"max_draws": 10**7}, "`max_draws` .* to 100,000"),
        ({"chains": 10**5}, "`chains` .* to 4,096"),
        ({"chains": 4000, "draws": 2000}, "`draws` of at most 1,600"),
        ({"chains": 4000, "max_draws": 2000}, "`max_draws` of at most 1,600"),
    ],
)
def test_the_sizes_of_a_fit_are_limited(options, message, small):
    with pytest.raises(InputError, match=message):
        jv.examples.PAPER_MODEL.fit(small, **options)


def test_many_chains_give_up_within_the_limit():
    assert (Options(chains=4000).max_draws, Options(chains=64).max_draws) == (1600, 5000)


@pytest.mark.parametrize(
    "sizes", [{"replicates": 10**8}, {"replicates": 10**5, "subjects": [9, 10]}, {"subjects": 10**9}, {"subjects": []}]
)
def test_the_sizes_of_a_study_are_limited(sizes, small, tmp_path):
    with pytest.raises(InputError, match=f"`{next(iter(sizes))}`"):
        jv.study(jv.examples.PAPER_MODEL, jv.examples.PAPER_VALUES, small, tmp_path, **sizes)
