"""The analyses as users run them: together, in shards, resumed, and into a report."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import rayexp
from rayexp.checkpoints import load_checkpoint
from rayexp.runs import Run
from rayexp.studies import harvest
from rayexp.studies.subject import Subject
from rayexp.studies.tiles import on_threads
from rayexp.study_config import ANALYSES, AnalyzeConfig
from tests.support import SMALL_ANALYSES, same_weights

SETTINGS = SMALL_ANALYSES | {"levels": 32, "alignment.cycles": 500, "probe.states": 300}
SETTINGS |= {"stability.levels": 12, "perturbation.levels": 12, "probe.levels": 3}
SETTINGS |= {
    "cycles.max_steps": 2000,
    "cycles.tolerance": 0.01,
    "orbits.max_steps": 5000,
    "injection.steps": 600,
}
SHARDED = "probe", "alignment"


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        results = rayexp.analyze("maze-ppo-gru", overrides=SETTINGS, out="run")
    return Run.open(folder / "run"), results


def shard_times(folder):
    return {file.name: file.stat().st_mtime_ns for file in Path(folder).glob("*.parquet")}


def test_a_trained_agent_clears_its_controls(analysed):
    _, found = analysed
    assert tuple(found) == ANALYSES
    stability, probe, aligned = found["stability"], found["probe"], found["alignment"]
    assert stability.untrained_median_ftli < -0.1 < stability.median_ftli < 0
    assert stability.stable == 1
    assert probe.states == 300 == probe.arrays["trained/states"].sum()
    assert probe.trained.valid > 0.9 > 0.4 > probe.untrained.valid
    assert probe.trained.median_closure_error < 1e-5
    assert aligned.cycles == 500 > aligned.paths
    assert aligned.validated > 0.8
    assert aligned.largest_closure_error < 1e-5
    assert aligned.mean_held_out > np.mean(aligned.untrained) > np.mean(aligned.pseudo)
    assert aligned.arrays["sweep"][2, 1].tolist() == pytest.approx(aligned.held_out, abs=1e-12)
    assert aligned.verdicts[0].control == "untrained network"
    conditions = found["injection"].conditions
    assert conditions["full"].median_convergence == 0 == conditions["full"].never
    assert conditions["donor"].median_first_goal > 3 * conditions["full"].median_first_goal
    first, last = found["emergence"].points
    assert (first.iteration, last.iteration) == (0, 4000)
    assert found["emergence"].verdicts[0].outcome == "holds"


def test_the_basis_and_the_injections_share_no_level(analysed):
    run, found = analysed
    harvested = pq.read_table(run.path / "results/harvest")["level"].to_pylist()
    assert len(set(harvested)) == len(harvested) >= 500
    assert not set(harvested) & set(found["injection"].arrays["level"].tolist())


def test_the_report_opens_with_every_verdict_and_needs_no_network(analysed):
    run, found = analysed
    page = (run.path / "report.html").read_text()
    text = page[: page.index("<script")].replace("&#39;", "'")
    opening = text[: text.index("Does it adapt?")]
    for verdict in (verdict for study in found.values() for verdict in study.verdicts):
        assert re.search(f"{re.escape(verdict.claim)}.*\n.*>{verdict.outcome}<", opening)
    assert "one training seed" in opening
    links = re.findall(r'(?:src|href)="([^"]{0,5})', text)
    assert set(links) == {"data:"}
    assert len(links) - 1 == len(list(run.path.glob("figures/*.png"))) == 13
    assert re.findall(r'<div id="(\w+)"', text) == ["loops", "orbits", "manifolds"]
    assert "<script src" not in page[len(text) :][:200]


def test_saved_results_read_back_whole(analysed):
    run, found = analysed
    written = (run.path / "results/probe.json").stat().st_mtime_ns
    again = rayexp.analyze(run, overrides=SETTINGS | {"workers": 1}, resume=True)
    assert again == found
    assert (run.path / "results/probe.json").stat().st_mtime_ns == written
    for name, study in found.items():
        np.testing.assert_equal(again[name].arrays, study.arrays)


def test_ray_data_in_other_shards_gives_the_same_rows(analysed, ray_cluster):
    run, found = analysed
    settings = SETTINGS | {"workers": 2, "shards": 2}
    on_ray = rayexp.analyze("maze-ppo-gru", overrides=settings, only=SHARDED, out="ray")
    assert on_ray == {name: found[name] for name in SHARDED}
    for name in "probe", "harvest":
        ours, theirs = Path("ray/results", name), run.path / "results" / name
        assert len(shard_times(ours)) < len(shard_times(theirs))
        assert pq.read_table(ours)[:500].equals(pq.read_table(theirs)[:500])


def test_a_stopped_harvest_redoes_no_finished_shard(analysed, monkeypatch):
    whole, made = harvest._numbered_tile, []

    def stopping(subject, size, number):
        made.append(number)
        if number == 2 and made.count(2) == 1:
            raise KeyboardInterrupt
        return whole(subject, size, number)

    monkeypatch.setattr(harvest, "_numbered_tile", stopping)
    with pytest.raises(KeyboardInterrupt):
        rayexp.analyze("maze-ppo-gru", overrides=SETTINGS, only="alignment")
    (folder,) = Path("runs").glob("*/results/harvest")
    finished = shard_times(folder)
    assert len(finished) == 2

    settings = SETTINGS | {"shards": 1}
    resumed = rayexp.analyze("maze-ppo-gru", overrides=settings, only="alignment", resume=True)
    assert resumed["alignment"] == analysed[1]["alignment"]
    assert made.count(0) == made.count(1) == 1
    assert finished.items() < shard_times(folder).items()


def test_shards_of_other_settings_are_not_reused_and_a_damaged_one_is_named(analysed):
    run = shutil.copytree(analysed[0].path, "copy")
    settings = SETTINGS | {"probe.states": 7, "probe.levels": 1}
    found = rayexp.analyze(run, overrides=settings, only="probe", resume=True)["probe"]
    assert len(pq.read_table("copy/results/probe")) == 2 * found.states == 14
    Path("copy/results/probe.json").unlink()
    Path("copy/results/probe/0000000-0000000.parquet").write_bytes(b"cut")
    with pytest.raises(rayexp.InputError, match=r"0000000\.parquet.*Delete it"):
        rayexp.analyze(run, overrides=settings, only="probe", resume=True)


def test_the_control_is_the_runs_first_checkpoint_in_every_thread():
    policy = rayexp.load_policy("maze-es-gru")
    first = load_checkpoint(policy.run, policy.run.checkpoints[0])
    subject = Subject(policy, AnalyzeConfig())
    for control in on_threads(lambda _: subject.untrained(), range(64), workers=8):
        assert same_weights(control, first)


def test_a_larger_initial_scale_makes_the_control_chaotic(analysed):
    policy, settings = rayexp.load_policy("maze-ppo-gru"), SETTINGS | {"untrained_scale": 12}
    found = rayexp.analyze(policy, overrides=settings, only="stability")["stability"]
    assert found.untrained_median_ftli > 0
    assert found.median_ftli == analysed[1]["stability"].median_ftli


def test_an_agent_with_no_cycle_gets_no_claim(analysed):
    policy = rayexp.load_policy("maze-es-gru")
    policy.head.weight.data.zero_()
    settings = SMALL_ANALYSES | {"levels": 2, "env.timeout": 1, "env.size": 30}
    found = rayexp.analyze(policy, overrides=settings, out="run")
    assert found["probe"].states == found["stability"].cycles == found["injection"].trials == 0
    assert {v.outcome for study in found.values() for v in study.verdicts} == {"can't tell"}
    assert "nan" not in re.sub(r'base64,[^"]*', "", Path("run/report.html").read_text()[:20_000])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"only": ""}, "names no analysis"),
        ({"only": "probe, Alignement"}, "Did you mean alignment"),
        ({"overrides": {"alignment.modes": 60}}, "behavior_components=50"),
        ({"overrides": {"probe.states": 0}}, "probe.states"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, message):
    with pytest.raises(rayexp.InputError, match=message):
        rayexp.analyze("maze-ppo-gru", **arguments)
    assert not list(Path().iterdir())


def test_a_cycle_analysis_without_verdicts_still_opens():
    run = Path(shutil.copytree(Run.open("maze-es-gru"), "old"))
    shutil.copytree(
        Path(__file__).parent / "data/format-1-cycles", run / "results", dirs_exist_ok=True
    )
    old = json.loads((run / "results/cycles.json").read_text())
    saved = json.dumps(old | {"iteration": Run(run).iterations})
    (run / "results/cycles.json").write_text(saved)
    rayexp.analyze(run, overrides=SMALL_ANALYSES | {"levels": 1}, only="emergence")
    assert (run / "results/cycles.json").read_text() == saved
    page = (run / "report.html").read_text()
    assert f"{100 * json.loads(saved)['result']['solves']:.1f}%" in page
    assert "First and last paths" in page
