import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.dense_can import DenseNetwork
from rayexp.can.config import can_config
from rayexp.custom_models.attractor.curriculum import form_symbols, teach
from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import TransitionSettings
from rayexp.custom_models.attractor.simulation import Simulation
from rayexp.custom_models.attractor.wiring import cue_images, distances
from rayexp.custom_models.kernels import controller as bg
from rayexp.custom_models.kernels.lessons import FRESH, NOTHING, RECUED
from rayexp.custom_models.kernels.noise import Noise, draw, new_noise


def settings_of(preset, **changes):
    return can_config(preset, {k.replace("__", "."): v for k, v in changes.items()}).plain


def source(noise, count):
    def normals():
        first = draw(*noise, count)
        return noise.values[first : first + count].copy()

    return normals


def twins(network, settings, dynamics=None):
    """The simulator and the dense oracle, from the same weights and with the same noise."""
    matrices = network.copy().matrices()
    simulation = Simulation(network, settings, "twins", dynamics)
    noise = source(Noise(*(array.copy() for array in simulation.tape.noise)), network.neurons)
    cues = cue_images(settings.network.cues, settings.network.symbols)
    return simulation, DenseNetwork(matrices, cues, settings, noise, dynamics)


def assert_same_weights(network, dense):
    for name in "W_attr", "W_next", "W_prev", "W_out", "prototypes":
        np.testing.assert_allclose(
            network.matrices()[name], dense.w[name], 1e-4, 2e-6, err_msg=name
        )


def test_noise_is_independent_and_normal():
    normals = source(new_noise(np.random.default_rng(0), 200), 200)
    values = np.array([normals() for _ in range(10_000)], float)
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.01
    assert np.sum(np.abs(values) > 4) == pytest.approx(2 * stats.norm.sf(4) * values.size, rel=0.3)
    flat, bound = values.ravel(), 4.5 / np.sqrt(values.size)
    for lag in 1, 200, 256, 312, 512, 1000:
        for power in 1, 2:
            assert abs(np.corrcoef(flat[lag:] ** power, flat[:-lag] ** power)[0, 1]) < bound


def test_the_streams_are_xoshiro128_plus_plus():
    def words(s):
        def rotate(x, k):
            return (x << k | x >> 32 - k) % 2**32

        while True:
            yield (rotate((s[0] + s[3]) % 2**32, 7) + s[0]) % 2**32
            shifted = (s[1] << 9) % 2**32
            for into, other in (2, 0), (3, 1), (1, 2), (0, 3):
                s[into] ^= s[other]
            s[2], s[3] = s[2] ^ shifted, rotate(s[3], 11)

    noise = new_noise(np.random.default_rng(1), 200)
    stream = words(noise.streams[::256].tolist())
    draw(*noise, 200)
    for block in 0, 512:
        radius = np.sqrt(-2 * np.log((next(stream) // 2 + 0.5) / 2**31))
        point = radius * np.exp(2j * np.pi * next(stream) / 2**32)
        assert noise.values[[block, block + 256]] == pytest.approx(
            [point.real, point.imag], abs=1e-4
        )


@pytest.mark.parametrize(
    "settings",
    [
        settings_of("ring"),
        settings_of("ring-published"),
        settings_of("snake-published", network__radius=30, network__symbols=7),
    ],
)
def test_phase_a_follows_the_equations(settings):
    network = Network.new(settings.network, 0)
    simulation, dense = twins(network, settings, settings.phase_a if settings.published else None)
    symbols = np.array([0, 3, 0, 6, 1])
    simulation.imprint(symbols)
    for symbol in symbols:
        dense.imprint(symbol)
    assert np.array_equal(simulation.raster(60), dense.spikes[-60:])
    assert np.sum(dense.spikes) > 1000
    assert_same_weights(network, dense)


@pytest.mark.parametrize(
    "settings",
    [
        settings_of("ring-published"),
        settings_of("snake-published-40", transition__learn_window="early"),
        settings_of("ring-published-40", physics__activity="spike"),
        settings_of("ring-published-40", physics__activity="ema_voltage"),
        settings_of("ring-published-40", controller__kind="bg", controller__epsilon=1),
        settings_of("ring", transition__displacement=3, network__radius=12),
        settings_of(
            "snake", network__long_range=0.01, network__symbols=13, transition__displacement=3
        ),
    ],
)
def test_transitions_follow_the_equations(settings):
    network, _ = form_symbols(settings)
    simulation, dense = twins(network, settings)
    last = settings.network.symbols - 1
    moves = simulation.schedule([4, 5, last, 0, 2, 7], [0, 0, 0, 1, 1, 0], [FRESH, RECUED] * 3)
    moves["draws"][:, 1] = [0.1, 0.5, 0.9] * 2
    simulation.play(moves, learn=True)
    for move in moves:
        answer = dense.transition(
            move["start"],
            1 - 2 * move["gate"],
            reset=move["entry"] == FRESH,
            wait=settings.controller.wait_steps * (move["action"] == bg.WAIT),
            learn=move["action"] != bg.GO_NO_LEARN,
        )
        assert answer == move["answer"]
    steps = moves["onset"][-1] + settings.transition.horizon
    assert np.array_equal(simulation.raster(steps), dense.spikes[-steps:])
    assert_same_weights(network, dense)
    if settings.controller.kind == "bg":
        assert set(moves["action"]) == {bg.GO, bg.GO_NO_LEARN, bg.WAIT}


def test_a_long_run_is_the_same_in_pieces_and_changes_no_weight():
    settings = settings_of("ring")
    network, _ = form_symbols(settings)
    whole, pieces = (Simulation(network.copy(), settings, "run") for _ in range(2))
    before = whole.network.copy().matrices()
    for simulation, lengths in (whole, [600]), (pieces, [1, 2, 297, 300]):
        simulation.play(simulation.schedule([3]), learn=False)
        assert [simulation.run(steps) for steps in lengths][-1] == 3
    np.testing.assert_allclose(whole.state, pieces.state, atol=1e-4)
    assert all(np.array_equal(before[name], whole.network.matrices()[name]) for name in before)
    whole.state[:] = 0
    assert whole.run(50) == NOTHING


@pytest.mark.parametrize(
    ("window", "span"),
    {
        "mean": (0, 120),
        "tail": (90, 120),
        "late": (114, 120),
        "early": (0, 6),
        "mid": (57, 63),
        "impulseOnly": (0, 1),
        "meanNoImpulse": (100, 120),
        "tailNoImpulse": (100, 120),
        "lateNoImpulse": (114, 120),
    }.items(),
)
def test_windows(window, span):
    timing = TransitionSettings(gate_steps=120, free_steps=0, tail_steps=30, exclude_first=100)
    assert timing.span(window) == span


@given(st.integers(4, 64))
def test_cues_overlap_alike_at_any_number_of_symbols(symbols):
    ring, snake = (cue_images(name, symbols).astype(int) for name in ("ring", "snake"))
    assert {*ring.sum(1), *snake.sum(1)} == {48}
    assert (snake @ snake[0])[:4].tolist() == [48, 32, 16, 0]
    if symbols >= 10:
        shared = (ring * np.roll(ring, 1, 0)).sum(1)
        assert 16 <= shared.min() <= shared.max() <= 28


def test_only_the_ring_joins_its_ends():
    ring, line, folded = (
        distances("ring", 10, 2),
        distances("snake", 10, 0),
        distances("snake", 10, 2),
    )
    assert (ring[0, 199], line[0, 199], ring[0, 100]) == (1, 199, 100)
    assert (folded[66, 67], folded[0, 133]) == (20, 20)
    assert folded[:20, 180:].min() > 30


def test_long_range_edges_have_their_share_and_join_only_the_moves():
    local = Network.new(settings_of("snake").network, 0).matrices()
    joined = Network.new(settings_of("snake", network__long_range=0.1).network, 0).matrices()
    assert joined["next_mask"][local["next_mask"] == 0].mean() == pytest.approx(0.1, abs=0.01)
    assert np.array_equal(joined["W_attr"], local["W_attr"])


def test_the_controller_learns_only_the_action_that_it_took():
    gate = bg.Controller(3, 0.1, 2.0, 5, True, 1.0, np.zeros((4, 5)), np.zeros(5), np.zeros(4))
    bg.describe(gate, np.array([8, 4, 2, 2, 0, 4, 0, 0], "f"), 4)
    assert gate.features == pytest.approx([1, 2.5, 0.75, 0.5, 4])
    bg.reward(gate, bg.WAIT, 1.0)
    assert gate.weights[bg.WAIT] == pytest.approx(0.05 * gate.features)
    assert np.count_nonzero(gate.weights) == 5

    odds = np.exp(0.05 * gate.features @ gate.features / 2)
    picks = np.linspace(0, 1, 1000, endpoint=False)
    for explore, share in (0.5, odds / (odds + 2)), (0.05, 1 / 3):
        chosen = [bg.choose(gate, explore, pick) for pick in picks]
        assert chosen.count(bg.WAIT) / 1000 == pytest.approx(share, abs=0.002)
    assert bg.choose(gate._replace(samples=False), 0.0, 0.0) == bg.WAIT


def test_the_published_phases_stop_by_the_rule_and_keep_their_horizon():
    settings = settings_of(
        "ring-published", training__directions="sequential", training__transitions=1500
    )
    phases = teach(form_symbols(settings)[0], settings)
    assert list(phases) == ["rehearsal", "B", "C", "D", "E"]
    counting = phases["B"]
    assert counting.training_accuracy >= 0.99 > counting.scores[-201:-1].mean()
    follows = counting.transitions["entry"][1:] == RECUED
    assert (counting.transitions["start"][1:] == counting.transitions["target"][:-1])[follows].all()
    assert [set(phases[name].transitions["gate"]) for name in "CDE"] == [{0}, {1}, {0, 1}]
    # At the reference's fallback of 40 steps, this is about 0.7.
    assert phases["E"].training_accuracy > 0.85
