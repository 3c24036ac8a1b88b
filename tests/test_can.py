import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

import rayexp
from rayexp.can.config import CanConfig, can_config
from rayexp.can.snapshots import read_snapshot, write_snapshot
from rayexp.custom_models.attractor.network import Network
from rayexp.loading import CAN_PRESETS, dump, flatten, presets, resolve
from tests.support import SMALL_NETWORK, SMALL_SEARCH, tracked_runs

# In the form that the reference implementation writes.
BEST = {
    "topology": "snake",
    "phaseBC": {
        **{"k_inhib": 3, "v_th": 1.1, "alpha": 0.91, "wInRowNorm": 4.5, "wAttrRowNorm": 2},
        **{"etaTrans": 0.02, "tTrans": 40, "tailLen": 10},
    },
    "semantics": {
        **{"evalWindow": "mean", "learnWindow": "mean", "settleWindow": "tail"},
        **{"excludeFirstK": 0, "activityMode": "ema_spike", "activityAlpha": 0.15},
    },
    "bg": {"epsilon": 0.02, "temperature": 1.4, "waitSteps": 20, "sampleActions": False},
    "scores": {"accuracy": 0.1, "sustain": 1, "collapse": 0.9, "score": None, "invalidReason": "x"},
    "trials": 280,
    "evaluatedTrials": 270,
    "seed": 7,
}


def test_train_fills_its_folder_and_mlflow():
    found = rayexp.can.train("ring", {"test.repeats": 5}, out="<b>run")
    assert (found.accuracy, found.verdict) == (1, "attractor")
    page = found.report.read_text()
    assert page.count("<img") == 5
    assert "training_accuracy" not in page
    tracked = tracked_runs()["<b>run"]
    assert (tracked.info.status, tracked.data.tags["verdict"]) == ("FINISHED", "attractor")
    assert tracked.data.metrics["held_accuracy"] == 1
    assert tracked.data.params["physics.k_inhib"] == "20.0"

    moves = rayexp.can.load_network(found).matrices()["W_next"]
    by_symbol = moves.reshape(10, 20, 10, 20).sum((1, 3))
    assert by_symbol.argmax(0).tolist() == [*range(1, 10), 0]
    for wrong in (
        rayexp.evaluate,
        rayexp.load_policy,
        lambda run: rayexp.can.megatune(run, resume=True),
    ):
        with pytest.raises(rayexp.InputError, match="a run of `rayexp can train`"):
            wrong(found.run_dir)


def test_megatune_gives_one_winner_on_any_workers_and_its_file_trains(ray_cluster):
    settings = SMALL_NETWORK | SMALL_SEARCH | {"controller.kind": "bg", "search.tracked": 1}
    settings |= {"search.controller_candidates": 2}
    on_tune = rayexp.megatune("ring-published", settings | {"workers": 2}, out="two")
    assert list(on_tune.stages) == [
        "phase_a",
        "guardrail",
        "physics",
        "windows",
        "controller",
        "probe",
    ]
    assert {"two", "physics", "verification", "countingOn"} <= tracked_runs().keys()

    # From that run's snapshot, here. The probe's seeds then share its Phase A.
    snapshot = {"phase_a.snapshot": Path("two/phaseA_state_ring.json.gz"), "workers": 0}
    here = rayexp.megatune("ring-published", settings | snapshot, out="Here")
    assert here.winner.items() <= on_tune.winner.items()
    assert here.score == on_tune.score

    best = json.loads(on_tune.best_file.read_text())
    for section in "phaseBC", "semantics", "bg":
        assert best[section].keys() == BEST[section].keys()
    assert best["scores"]["score"] == on_tune.score
    again = rayexp.can.train(on_tune.best_file)
    assert vars(on_tune.verification["countingOn"]).items() <= vars(again).items()

    with pytest.raises(rayexp.InputError, match=r"seed=0, not 1"):
        rayexp.megatune("ring-published", settings | {"seed": 1}, out="two", resume=True)


def test_the_table_sets_our_cells_beside_the_papers_and_resumes():
    settings = SMALL_NETWORK | {"table.seeds": 2}
    table = rayexp.can.table(overrides=settings, out="table")
    cells = {(c.topology, c.controller, c.curriculum, c.horizon): c for c in table.cells}
    assert len(cells) == 16
    assert cells["snake", "standard", "countingOff", 40].paper == 0.945
    assert cells["ring", "bg", "countingOff", 120].paper == 0.365
    assert not any("attractor" in cell.verdicts for cell in table.cells)
    assert len(tracked_runs()) == 17

    kept, lost = Path("table/results/cells/0-0.json"), Path("table/results/cells/11-1.json")
    written = kept.stat().st_mtime_ns
    lost.unlink()
    assert rayexp.can.table("table", {"workers": 1}, resume=True) == table
    assert (kept.stat().st_mtime_ns, len(tracked_runs())) == (written, 17)


@pytest.mark.parametrize("name", presets(CAN_PRESETS))
def test_a_preset_survives_being_saved(name):
    config = can_config(name, {})
    assert resolve(CanConfig, dump(config)) == config
    assert config.axes("physics")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_references_best_file_is_read(encoding):
    Path("Best.JSON").write_text(json.dumps(BEST, indent="\t"), encoding, newline="\r\n")
    config = can_config("Best.JSON", {})
    assert (config.protocol, config.network.cues, config.seed) == ("published", "snake", 0)
    assert (config.physics.w_in, config.physics.beta, config.training.eta_trans) == (
        4.5,
        0.15,
        0.02,
    )
    assert (config.controller.kind, config.controller.sample_actions) == ("bg", False)
    assert config.search.allow_impulse


@pytest.mark.parametrize("text", ["2..32", "2 - 32", "2.0..3.2e1"])
def test_a_range_may_be_typed_in_several_ways(text):
    axis = can_config("ring", {"search.k_inhib": text}).axes("physics")["physics.k_inhib"]
    assert (axis.values, axis.is_range) == ((2, 32), True)


@pytest.fixture
def snapshot():
    config = can_config("ring-published", {"phase_a.snapshot": "Saved.json.gz"})
    network = Network.new(config.network, 0)
    write_snapshot(Path("Saved.json.gz"), network, config)
    return config, network, json.loads(gzip.decompress(Path("Saved.json.gz").read_bytes()))


def test_a_snapshot_is_row_major_and_may_lack_w_prev(snapshot):
    config, network, saved = snapshot
    assert saved["W_in"][3 * 256 + 7] == network.matrices()["W_in"][3, 7]
    del saved["W_prev"]
    saved["digitPrototypes"][2] = None
    Path("plain.json").write_text(json.dumps(saved), "utf-8-sig")
    for each in config, config.changed({"phase_a.snapshot": "plain.json"}):
        for name, matrix in read_snapshot(each).matrices().items():
            assert np.array_equal(matrix, network.matrices()[name])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"topology": "snake"}, "network.cues=ring"),
        ({"W_out": [0] * 7}, "W_out has 7 values"),
        ({"W_attr": [float("nan")]}, "W_attr.0"),
        ({"neuronParams": {"v_reset": 0, "refractory_period": 3}}, "refractory_period"),
        (b"\x1f\x8b\x08 cut short", "Can't read"),
    ],
)
def test_a_bad_snapshot_is_refused_before_anything_is_written(snapshot, damage, message):
    if isinstance(damage, dict):
        damage = gzip.compress(json.dumps(snapshot[2] | damage).encode(), 1)
    Path("Saved.json.gz").write_bytes(damage)
    with pytest.raises(rayexp.InputError, match=message):
        rayexp.can.train("ring-published", {"phase_a.snapshot": "Saved.json.gz"})
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("command", "source", "settings", "message"),
    [
        ("train", "rng", {}, "Did you mean ring?"),
        ("train", "maze-es-gru", {}, "rayexp train maze-es-gru"),
        ("train", "ring", {"symbols": 12}, "network.symbols"),
        ("train", "ring", {"network.symbols": 65}, "64"),
        ("train", "ring", {"device": "cuda"}, "device=cpu"),
        ("train", "ring", {"search.candidates": 5}, "megatune"),
        ("train", "ring", {"controller.epsilon": 0.1}, "controller.kind=bg"),
        ("train", "ring", {"phase_a.v_th": 1}, "protocol=attractor"),
        ("train", "ring", {"transition.exclude_first": 40}, "below"),
        ("train", "ring-published", {"network.long_range": 0.1}, "network.radius"),
        ("train", "ring-published", {"transition.gate_steps": 20}, "tail_steps=30"),
        ("train", "ring-published", {"phase_a.snapshot": "gone.json"}, "gone.json"),
        ("megatune", "ring", {"physics.k_inhib": 4}, "search.k_inhib"),
        ("megatune", "ring", {"search.k_inhib": "32..2"}, "lower number"),
        ("megatune", "ring", {"search.alpha": "0.9..1.5"}, "search.alpha=0.9..1.5"),
        ("megatune", "ring", {"search.alpha": "0,85"}, "search.alpha=0,85"),
        ("megatune", "ring", {"search.gate_steps": "5.5..9"}, "integer"),
        ("megatune", "ring", {"transition.learn_window": "late"}, "must match"),
        ("megatune", "ring-published-40", {"search.allow_impulse": False}, "NoImpulse"),
        ("table", "paper", {"controller.kind": "bg"}, "a cell for each"),
    ],
)
def test_bad_settings_are_refused(command, source, settings, message):
    with pytest.raises(rayexp.InputError, match=re.escape(message)):
        getattr(rayexp.can, command)(source, settings)
    assert not list(Path().iterdir())


def test_the_manual_lists_every_key():
    page = (Path(__file__).parents[1] / "docs/attractor-settings.md").read_text()
    firsts = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    listed = {key for cell in firsts for key in re.findall(r"`([\w.]+)`", cell)}
    assert listed == flatten(CanConfig().model_dump()).keys()
