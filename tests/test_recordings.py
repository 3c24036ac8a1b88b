"""Recorded states with no model, and the comparison of agents."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rayexp
from rayexp.analysis.recurrence import recurrence
from rayexp.loading import resolve
from rayexp.recordings.files import read_trials
from rayexp.recordings.studies import study_loops, study_paths
from rayexp.study_config import FEW_COMPONENTS, RecordingConfig
from tests.support import EXAMPLES, tracked_runs


@given(st.integers(0, 999), st.integers(2, 40), st.sampled_from([0, 0.2]))
def test_a_noisy_loop_has_its_period_and_a_slow_drift_has_none(seed, period, noise):
    random = np.random.default_rng(seed)
    states = random.normal(size=(period, 20))[np.arange(100) % period]
    assert recurrence(states + noise * random.normal(size=states.shape), 0.2).period == period
    assert recurrence(random.normal(size=(100, 20)).cumsum(0), 0.2) is None


def test_a_loop_with_two_like_halves_is_not_taken_for_half():
    half = np.random.default_rng(0).normal(size=(10, 8))
    assert recurrence(np.tile(np.vstack([half, half + 0.2]), (4, 1)), 0.2).period == 20


def test_the_examples_laps_align_with_their_paths_unless_shuffled():
    made = runpy.run_path(EXAMPLES / "recording.py")
    loops, aligned = made["found"].values()
    assert list(loops.periods.values()) == made["periods"].tolist()
    assert loops.surrogate_loop < 0.2
    assert loops.verdicts[0].outcome == aligned.verdicts[0].outcome == "holds"
    assert aligned.rsa > 0.5
    (report,) = Path("runs").glob("laps-*/report.html")
    assert "Does it end on a loop?" in report.read_text()
    shuffled = {"states": made["rates"], "positions": made["positions"][::-1]}
    trials, config = read_trials(shuffled), resolve(RecordingConfig, FEW_COMPONENTS)
    assert (
        study_paths(trials, study_loops(trials, config)[1], config).verdicts[0].outcome == "fails"
    )


STATES = np.random.default_rng(0).random((2, 12, 11), np.float32)
TABLE = (
    pd.DataFrame(STATES.reshape(24, 11))
    .add_prefix("h")
    .assign(trial=np.repeat(["a", "b"], 12), step=np.arange(24) % 12, x=np.arange(24.0), y=0.0)
)


def test_every_format_and_way_of_saving_gives_the_same_trials():
    shuffled = TABLE.sample(frac=1, random_state=0)[sorted(TABLE)]
    shuffled.rename(columns=str.upper).to_csv(
        "A.CSV", sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    )
    TABLE.to_csv("b.tsv", sep="\t", index=False)
    TABLE[["trial", "x", "y"]].assign(state=list(STATES.reshape(24, 11))).to_parquet("c.parquet")
    np.savez("d.npz", states=STATES, positions=TABLE[["x", "y"]].to_numpy().reshape(2, 12, 2))
    for source in "A.CSV", "b.tsv", "c.parquet", "d.npz", shuffled:
        trials = read_trials(source)
        assert np.array_equal([trial.states for trial in trials], STATES)
        assert trials[1].positions[:, 0].tolist() == list(range(12, 24))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: TABLE.to_csv(file, sep=";", decimal=","), "column h0 must hold numbers"),
        (lambda file: TABLE.to_csv(file, encoding="utf-16"), "utf-8"),
        (lambda file: TABLE.drop(columns="trial").to_csv(file), "needs the columns trial"),
        (lambda file: TABLE.assign(h3=np.nan).to_csv(file), "column h3 has an empty cell"),
        (lambda file: TABLE.assign(step=0).to_csv(file), "two rows of one step"),
        (lambda file: TABLE.assign(H1=0).to_csv(file), "two columns named h1"),
        (lambda file: TABLE[:20].to_csv(file), "trial b has 8 steps"),
        (lambda file: Path(file).touch(), "No columns"),
        (lambda file: None, "No such file"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(write, message):
    write("bad.csv")
    with pytest.raises(rayexp.InputError, match=f"bad.csv.*{message}"):
        rayexp.analyze("bad.csv")
    assert not Path("runs").exists()


def test_pickled_arrays_are_refused():
    np.savez("bad.npz", states=np.array([{}]))
    with pytest.raises(rayexp.InputError, match="allow_pickle"):
        rayexp.analyze("bad.npz")


def test_an_agent_aligns_perfectly_with_itself_and_less_with_another():
    sizes = {"levels": 256, "alignment.neural_components": 10, "alignment.modes": 4}
    sizes |= {"cycles.max_period": 64, "orbits.max_steps": 1000}
    found = rayexp.compare(["maze-es-gru", "maze-es-gru", "maze-ppo-rnn"], None, sizes, out="both")
    itself, other, _ = found.pairs
    assert (itself.same_actions, found.same_core) == pytest.approx((1, 1))
    assert 1 > other.mean_held_out == found.other_core > 0.5
    assert itself.untrained < 1
    assert found.agents[2].score == rayexp.evaluate("maze-ppo-rnn", None, {"levels": 256}).final_spl
    loops = found.arrays["0/loops"]
    assert loops[0] == pytest.approx(loops[1], abs=1e-6)
    assert "maze-es-gru (1) and maze-ppo-rnn" in Path("both/report.html").read_text()
    assert tracked_runs()["both"].data.metrics["compare.other_core"] == found.other_core
    with pytest.raises(rayexp.InputError, match="Compare agents of one task"):
        rayexp.compare(["maze-es-gru", "coinrun-ppo-gru"])


def test_a_recording_is_not_mistaken_for_a_policy():
    with pytest.raises(rayexp.InputError, match="Only analyze"):
        rayexp.evaluate("laps.npz")
