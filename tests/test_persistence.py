import numpy as np
import pytest

from rayexp.analysis.assessment import experiment
from rayexp.analysis.persistence import Trials, judge
from rayexp.can.config import can_config
from rayexp.custom_models.kernels.lessons import NOTHING, TRANSITION


def assess(preset, changes=None):
    return experiment(can_config(preset, {"test.repeats": 10} | (changes or {})).plain).assessment


@pytest.mark.parametrize(
    "changes",
    [
        *({"seed": seed} for seed in range(5)),
        {"network.symbols": 16},
        {"training.directions": "joint"},
        {"training.eta_trans": 0, "physics.w_next": 0, "transition.displacement": 6},
    ],
)
def test_the_ring_is_an_attractor_that_counts(changes):
    found = assess("ring", changes)
    assert (found.verdict, found.counts_without_error) == ("attractor", 100)
    assert (found.accuracy, found.held_accuracy, found.control_accuracy) == (1, 1, 0)
    assert found.training_accuracy is None


def test_the_snake_fails_at_its_ends_until_long_edges_join_them():
    found = assess("snake")
    assert (found.verdict, found.accuracy, found.moves["9→0"]) == ("failed", 0.9, 0)
    assert "9→0" in found.reason
    joined = assess("snake", {"network.long_range": 0.1})
    assert joined.verdict == "attractor"
    assert joined.held_accuracy >= 0.99


def test_a_bump_that_never_moves_is_not_right_for_ending_where_it_began():
    found = assess("ring", {"training.eta_trans": 0, "test.counts": 10})
    assert (found.verdict, found.sustain, found.counts_without_error) == ("failed", 1, 0)
    assert found.count_accuracy == pytest.approx(0.1)


def test_the_published_ring_is_right_and_then_falls_silent():
    found = assess("ring-published", {"training.counting": False})
    assert (found.training_accuracy, found.verdict, found.sustain) == (1, "transient", 0)
    assert found.accuracy > 0.8 > 0.3 > found.control_accuracy


def test_a_readout_that_relabels_a_still_bump_is_a_shortcut():
    found = assess("ring-published-40", {"training.counting": False})
    assert min(found.accuracy, found.control_accuracy) > 0.95
    assert found.verdict == "transient"
    assert "shortcut" in found.reason


def test_stable_bumps_that_only_the_readout_moves_are_not_an_attractor():
    recipe = can_config("ring", {}).plain.model_dump(include={"physics", "network", "transition"})
    dynamics = {
        key: recipe["physics"][key] for key in ("k_inhib", "v_th", "alpha", "w_in", "w_attr")
    }
    recipe |= {"phase_a": dynamics, "rehearsal": dynamics}
    still = {"training.eta_trans": 0, "training.eta_attr": 0, "training.counting": False}
    found = assess("ring-published", recipe | still)
    assert min(found.accuracy, found.sustain) > 0.95
    assert (found.verdict, found.held_accuracy) == ("transient", 0)


@pytest.mark.parametrize(
    ("ended", "recovered", "control", "verdict", "word"),
    [
        (0, True, 0.1, "attractor", "Every"),
        (0, True, 0.9, "transient", "shortcut"),
        (None, False, 0.1, "transient", "stop"),
        (1, False, 0.1, "transient", "drifts"),
        (0, False, 0.1, "transient", "kick"),
    ],
)
def test_each_test_alone_denies_the_verdict(ended, recovered, control, verdict, word):
    moves = np.zeros(10, TRANSITION)
    moves["start"] = np.arange(10)
    moves["answer"] = moves["target"] = (moves["start"] + 1) % 10
    ended_on = np.full(10, NOTHING) if ended is None else moves["target"] + ended
    found, reason = judge(Trials(moves, ended_on, np.full(10, recovered)), control)
    assert found == verdict
    assert word in reason
