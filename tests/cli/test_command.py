import importlib
import re
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from conftest import ROOT
from scipy import stats

import jvtorch as jv
from jvtorch.cli.main import main
from jvtorch.storage import checkpoint

MODEL = """
[model]
subject = "id"
time = "t"
marker = "y ~ t"
random = "t"
outcome = "w ~ b0 + b1 + variance"
correlate = "coefficients"
"""


def command(folder, config, *options, name="fit"):
    (folder / "config.toml").write_text(config)
    return [name, str(folder / "config.toml"), "--out", str(folder / "out"), "--quiet", *options]


def test_a_wide_file_and_a_subject_file(small, tmp_path, hurried, capsys):
    small.pivot(index="id", columns="t", values="y").add_prefix("y").to_csv(tmp_path / "wide.csv", sep=";", decimal=",")
    small.groupby("id")[["w"]].first().to_parquet(tmp_path / "people.parquet")
    data = """
        [data]
        path = "wide.csv"
        decimal = ","
        subjects = { path = "people.parquet" }
        wide = { time = "t", columns = { y = ["y0", "y1", "y2", "y3", "y4"] } }
    """
    assert main(command(tmp_path, data + MODEL, "--seed", "1")) == 3
    printed = capsys.readouterr()
    assert "NOT CONVERGED" in printed.out
    expected = jv.examples.PAPER_MODEL.fit(small, seed=1, progress=False).summary()
    pd.testing.assert_frame_equal(expected, pd.read_csv(tmp_path / "out/summary.csv", index_col=0))
    pd.testing.assert_frame_equal(jv.load(tmp_path / "out/fit.jvt").summary(), expected)
    assert "Effects on w" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[modle]", "Did you mean 'model'"),
        ("[data\n", "not valid TOML"),
        ('[data]\npth = "a.csv"' + MODEL, "Did you mean 'path'"),
        ('[data]\npath = "none.csv"' + MODEL, "There is no file"),
        ('[data]\npath = "a.csv"' + MODEL + "randm = 1", "Did you mean 'random'"),
        ('[data]\npath = "a.csv"' + MODEL + "[fit]\nseeds = 1", "Did you mean 'seed'"),
        ('[data]\npath = "a.csv"' + MODEL + "[fit]\nsubjects = 1", "Unknown fit option"),
        ('[data]\npath = "a.csv"' + MODEL.replace("y ~ t", "y ~ tt"), "Unknown column 'tt'"),
        ('[data]\npath = "a.csv"\n[model]\nsubject = "id"', "needs `subject`"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(config, message, small, tmp_path, capsys):
    small.to_csv(tmp_path / "a.csv", index=False)
    assert main(command(tmp_path, config)) == 2
    assert re.fullmatch(f"jvtorch: error: .*{message}.*\n", capsys.readouterr().err)


def test_signals_and_time_limits_stop_a_run_that_then_resumes(paper, paper_fit, tmp_path, monkeypatch):
    paper.to_csv(tmp_path / "a.csv", index=False)
    words = command(
        tmp_path, '[data]\npath = "a.csv"' + MODEL + "[fit]\ncheckpoint_every = 0.05\ncompile = 1", "--seed", "1"
    )
    path = tmp_path / "out/checkpoint.jvt"
    assert main([*words, "--max-time", "0"]) == 4
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 4)):
        before = checkpoint.read(path).state.gradients
        with subprocess.Popen([sys.executable, "-m", "jvtorch", *words], stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and checkpoint.read(path).state.gradients < before + 100:
                time.sleep(0.05)
            process.send_signal(number)
            assert process.wait() == status
            assert "Traceback" not in process.stderr.read()
    monkeypatch.setattr(jv.Fit, "report", lambda *arguments: None)
    assert main(words) == 0
    assert jv.load(tmp_path / "out/fit.jvt").draws.equals(paper_fit.draws)


def test_help_imports_nothing_heavy():
    code = "import sys, jvtorch.cli.main; print(sorted({'torch', 'pandas'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_study_runs_in_parallel_resumes_and_refuses_another(paper_fit, tmp_path, capsys):
    config = (ROOT / "configs/paper_study.toml").read_text() + '[fit]\nmethod = "svi"\ncompile = true\ndraws = 500\n'
    assert main(command(tmp_path, config, "--replicates", "2", "--workers", "2", name="study")) in (0, 3)
    first, second = sorted((tmp_path / "out/replicates").iterdir())
    kept, lost = first.stat().st_mtime_ns, second.read_text()
    second.unlink()
    main(command(tmp_path, config, "--replicates", "3", "--workers", "1", name="study"))
    assert (first.stat().st_mtime_ns, second.read_text()) == (kept, lost)
    table = pd.read_csv(tmp_path / "out/study.csv", index_col=["method", "parameter"]).xs("outcome[variance]", level=1)
    assert table.loc["joint", ["truth", "power", "replicates"]].tolist() == [2, 1, 3]
    assert table.loc["least squares", "coverage"] == 0
    assert table.loc["least squares", "bias"] == pytest.approx(-1.53, abs=0.2)
    assert main(command(tmp_path, config.replace('b1]" = 0\n', 'b1]" = 1\n'), name="study")) == 2
    assert "another value of outcome[b1]" in capsys.readouterr().err


def test_the_power_config_simulates_its_covariates(tmp_path):
    config = (ROOT / "configs/power.toml").read_text().replace("compile = true", "")
    config = config.replace("[500, 1000, 2000]", "[1500, 2000]").replace('"svi"', '"ml"')
    main(command(tmp_path, config, "--replicates", "1", "--workers", "1", name="study"))
    table = pd.read_csv(tmp_path / "out/study.csv").query("method == 'joint' and parameter == 'mean[age]'")
    assert table[["subjects", "truth"]].to_numpy().tolist() == [[1500, 0.5], [2000, 0.5]]
    assert table["bias"].abs().max() < 0.12  # three standard errors


def test_short_simulation_based_calibration(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    calibration = importlib.import_module("calibration")
    ranks = pd.DataFrame([calibration.replicate(30, {"draws": 50}, seed) for seed in range(1, 6)])
    assert stats.kstest(ranks.to_numpy().ravel(), "uniform").pvalue > 0.01
    assert ((ranks - 0.5).abs() <= 0.475).mean().mean() > 0.88
