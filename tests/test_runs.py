import re
import shutil
from pathlib import Path

import gymnasium
import pytest
from mlflow import MlflowClient

import rayexp
from rayexp.runs import Run
from rayexp.tracking import tracking_uri
from tests.support import SMALL, same_weights

QUICK = SMALL["es"] | {"workers": 0, "stop.iterations": 2}
FEW = {"levels": 8, "cycles.max_steps": 5000}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def tracked():
    client = MlflowClient(tracking_uri())
    return client, client.search_runs([client.get_experiment_by_name("rayexp").experiment_id])


@pytest.fixture
def run():
    return rayexp.train("maze-es-gru", QUICK, out="first")


def test_nothing_is_overwritten(run):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    before = contents("first") | contents("notes")
    for message, attempt in {
        "already holds a run": lambda: rayexp.train("maze-es-gru", QUICK, out="first"),
        "not an empty folder": lambda: rayexp.train("maze-es-gru", QUICK, out="notes"),
        "no run to resume": lambda: rayexp.train("maze-es-gru", QUICK, out="notes", resume=True),
        "seed=0, not 1": lambda: rayexp.train(run, {"seed": 1}, resume=True),
        "Add --resume": lambda: rayexp.analyze("maze-es-gru", out="first"),
        "another policy": lambda: rayexp.analyze("maze-es-gru", out="first", resume=True),
    }.items():
        with pytest.raises(rayexp.InputError, match=message):
            attempt()
    with run.locked(), pytest.raises(rayexp.InputError, match="Another command"):
        rayexp.train(run, {"stop.iterations": 3}, resume=True)
    assert contents("first") | contents("notes") == before


def test_the_saved_config_repeats_the_run_and_resume_finds_the_newest(run):
    again = rayexp.train("first/config.yaml")
    assert same_weights(rayexp.load_policy(run), rayexp.load_policy(again))
    assert rayexp.train("first/config.yaml", {"stop.iterations": 3}, resume=True) == again
    assert (run.iterations, again.iterations) == (2, 3)


def test_a_run_folder_doesnt_hide_the_preset_of_its_name():
    first = rayexp.train("maze-es-gru", QUICK, out="maze-es-gru")
    assert rayexp.train("maze-es-gru", QUICK) != first


def test_a_write_that_fails_leaves_the_folder_as_it_was(run):
    before = contents(run)
    with pytest.raises(OSError, match="full"), run.writing("checkpoints/000003") as folder:
        folder.mkdir()
        raise OSError("full")
    assert contents(run) == before


def test_a_damaged_checkpoint_is_named_and_the_one_before_resumes(run):
    expected, last = rayexp.load_policy(run), run.checkpoints[-1]
    (last / "policy.safetensors").write_bytes(b"cut")
    with pytest.raises(rayexp.InputError, match=r"000002/policy\.safetensors"):
        rayexp.evaluate(run)
    shutil.move(last, "damaged")
    assert same_weights(rayexp.load_policy(rayexp.train(run, resume=True)), expected)
    assert [row["iteration"] for row in run.curve] == [0, 1, 2]


def test_a_newer_format_is_refused(run):
    run.write("run.json", {"format": 2})
    with pytest.raises(rayexp.InputError, match="format 2"):
        Run.open(run)


def test_mlflow_mirrors_a_run_across_a_resume_and_an_analysis(run):
    rayexp.train(run, {"stop.iterations": 4}, resume=True)
    study = rayexp.analyze(run, overrides=FEW, only="cycles")["cycles"]
    client, (found,) = tracked()
    assert found.info.status == "FINISHED"
    assert found.data.params["model.hidden_size"] == "16"
    assert found.data.tags["resumed.stop.iterations"] == "4"
    assert found.data.metrics["cycles.solves"] == study.solves
    assert found.data.metrics["evaluation.final_spl"] == rayexp.evaluate(run).final_spl
    history = client.get_metric_history(found.info.run_id, "validation.solved")
    assert sorted((point.step, point.value) for point in history) == [
        (row["steps"], row["validation.solved"]) for row in run.curve
    ]
    copy = Path(client.download_artifacts(found.info.run_id, ""))
    assert (copy / "figures/cycles.png").read_bytes().startswith(b"\x89PNG")
    assert same_weights(rayexp.load_policy(copy), rayexp.load_policy(run))


def test_the_store_stays_in_a_folder_with_an_awkward_name(monkeypatch):
    Path("50%25 done?").mkdir()
    monkeypatch.chdir("50%25 done?")
    rayexp.train("maze-es-gru", QUICK)
    assert Path("runs/mlflow.db").exists()
    assert list(Path("runs/mlartifacts").rglob("report.html"))
    assert len(list(Path("..").iterdir())) == 1


def test_a_store_that_is_down_loses_nothing(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://user:secret@store")
    run = rayexp.train("maze-es-gru", QUICK)
    assert "MLflow is behind" in caplog.text
    assert "secret" not in caplog.text
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('other.db').resolve()}")
    rayexp.train(run, resume=True)
    client, (found,) = tracked()
    assert len(client.get_metric_history(found.info.run_id, "validation.solved")) == 3


def test_the_report_stands_alone_and_keeps_names_as_text():
    name = "<b>it's.yaml"
    Path(name).write_text("preset: maze-es-gru")
    run = rayexp.train(name, QUICK)
    rayexp.analyze(run, overrides=FEW, only="cycles")
    page = (run.path / "report.html").read_text()
    assert "<b>" not in page
    assert [link[:14] for link in re.findall(r'<img .*src="([^"]*)', page)] == [
        "data:image/png"
    ] * 2
    # Training on makes the analysis stale, so the report drops it.
    rayexp.train(run, {"stop.iterations": 3}, resume=True)
    assert "hasn't been analysed" in (run.path / "report.html").read_text()


def test_analysing_a_bundled_agent_writes_a_copy_whatever_the_workers():
    before = contents(Run.open("maze-es-gru"))
    settings = FEW | {"levels": 70}
    first = rayexp.analyze(
        "maze-es-gru", overrides=settings | {"workers": 0}, only="cycles", out="copy"
    )
    assert first == rayexp.analyze(
        "maze-es-gru", overrides=settings | {"workers": 2}, only="cycles"
    )
    written = Path("copy/results/cycles.csv").stat().st_mtime_ns
    assert first == rayexp.analyze(
        "maze-es-gru", overrides=settings, only="cycles", out="copy", resume=True
    )
    assert Path("copy/results/cycles.csv").stat().st_mtime_ns == written
    assert len(list(Path("runs").glob("maze-es-gru-*/report.html"))) == 1
    assert contents(Run.open("maze-es-gru")) == before


def test_a_policy_in_memory_is_measured_as_it_is_on_the_maze_given():
    policy = rayexp.load_policy("maze-es-gru")
    small = rayexp.evaluate(policy, overrides={"env.size": 5})
    assert small == rayexp.evaluate(policy, rayexp.Maze(size=5)) != rayexp.evaluate(policy)
    assert small == rayexp.evaluate(policy, gymnasium.make("rayexp/Maze-v0", size=5))
    policy.head.weight.data.zero_()
    assert rayexp.analyze(policy, overrides=FEW, only="cycles")["cycles"].solves < 0.3
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "name",
    [f"maze-{method}-{core}" for method in ("ppo", "es") for core in ("rnn", "gru", "mamba")],
)
def test_a_bundled_agent_scores_what_its_run_recorded(name):
    recorded, scores = Run.open(name).result("evaluation")["result"], rayexp.evaluate(name)
    for key in "solved", "first_spl", "final_spl":
        assert getattr(scores, key) == pytest.approx(recorded[key], abs=0.01)
