import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rayexp
from rayexp.custom_models.vision import FRAME_SIZE, FrameEncoder, Sight
from rayexp.envs import encoded_procgen, procgen_setup
from rayexp.envs.encoded_procgen import EncodedProcgen
from rayexp.envs.game_tree import GameTree
from rayexp.envs.games import Game
from rayexp.envs.levels import LEVELS_PER_SPLIT
from rayexp.envs.procgen import Procgen

LEFT, STAY, UP, RIGHT = 1, 4, 5, 7


def started(game, levels, **options):
    env = Procgen(game, **options)
    env.start(np.array(levels))
    return env


def act(env, actions):
    count = len(env.observation)
    return env.step(np.broadcast_to(actions, count), np.ones(count, bool))


def frames(env):
    return env.observation[:, :FRAME_SIZE].copy()


@pytest.mark.parametrize("mode", ["easy", "hard"])
@pytest.mark.parametrize("game", get_args(Game))
def test_every_game_replays_its_level_exactly(game, mode):
    env = started(game, [3, 3 * LEVELS_PER_SPLIT - 1], mode=mode, timeout=25)
    script, seen = np.random.default_rng(0).integers(15, size=25), {}
    clock, ends = np.zeros(2, int), 0
    for _ in range(60):
        for row, (frame, place) in enumerate(zip(frames(env), env.position(), strict=True)):
            now = frame.tobytes(), *place
            assert seen.setdefault((row, clock[row]), now) == now
            assert -1 <= min(-place[0], place[1]) <= max(-place[0], place[1]) <= env.size
        ended = act(env, script[clock]).ended
        clock, ends = (clock + 1) * ~ended, ends + ended
    assert ends.min() >= 2
    assert len({frame for frame, *_ in seen.values()}) > 2


def test_an_episode_that_is_cut_off_restarts_the_same_level():
    env, other = started("coinrun", [7], timeout=10), started("coinrun", [8])
    first = frames(env)
    assert not np.array_equal(first, frames(other))
    for _ in range(3):
        assert [act(env, RIGHT).ended[0] for _ in range(10)] == [False] * 9 + [True]
        assert np.array_equal(frames(env), first)
        assert np.flatnonzero(env.observation[0, FRAME_SIZE:]).tolist() == [RIGHT, 15]


def test_positions_follow_the_keys():
    env = started("coinrun", [7, 7, 7])
    start = env.position()[0]
    for _ in range(5):
        act(env, [RIGHT, STAY, UP])
    right, still, up = env.position() - start
    assert (right[1] > 0, still.tolist(), up[0] < 0, up[1]) == (True, [0, 0], True, 0)


def test_the_coin_pays_ten_and_the_last_position_is_beside_it():
    env, solved = started("coinrun", range(12)), 0
    for _ in range(60):
        before, outcome = env.position(), act(env, 8)
        assert np.array_equal(outcome.reward, 10 * outcome.solved)
        if outcome.solved.any():
            assert np.array_equal(env.last_position()[outcome.solved], before[outcome.solved])
            assert (env.position()[outcome.solved, 1] == 1).all()
            solved += 1
    assert solved


def test_levels_that_end_at_once_are_told_apart():
    env = started("jumper", range(150))
    first, instant = frames(env), env.one_step()
    assert 0.02 < instant.mean() < 0.15
    assert np.array_equal(frames(env), first)
    assert act(env, LEFT).ended[instant].all()


@pytest.fixture(scope="module")
def sight():
    torch.manual_seed(0)
    return Sight(FrameEncoder("small", 8))


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from(["jumper", "miner", "bigfish"]), st.booleans())
def test_play_from_memory_equals_real_play(sight, seed, game, crowded):
    random, levels = np.random.default_rng(seed), np.array([seed, seed, seed + 1])
    real = started(game, levels, timeout=9)
    remembered = EncodedProcgen(real, GameTree(game, "easy", sight))
    remembered.start(levels)
    saved = real.snapshot()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoded_procgen, "MAX_TREE_VALUES", 128 * (30 if crowded else 10**4))
        for t in range(50):
            actions, active = random.choice([RIGHT, RIGHT, RIGHT, UP], 3), random.random(3) < 0.9
            outcomes = [env.step(actions, active) for env in (real, remembered)]
            assert np.array_equal(*outcomes)
            if t % 4 == 0:
                assert np.array_equal(real.last_position(), remembered.last_position())
            saved = real.snapshot() if t == 14 else saved
            for env in real, remembered:
                if t == 30:
                    env.restore(saved)
                if t == 40:
                    env.displace(active, np.random.default_rng(seed))
            assert np.array_equal(sight(real.observation), remembered.observation)
            assert np.array_equal(real.snapshot(), remembered.snapshot())


def test_each_distinct_frame_is_encoded_once(sight):
    encoded = []

    class Counting:
        size = sight.size

        def __call__(self, rows):
            encoded.extend(row.tobytes() for row in rows)
            return sight(rows)

    real = started("coinrun", [7, 7], timeout=20)
    env, shown = EncodedProcgen(real, GameTree("coinrun", "easy", Counting())), set()
    env.start(np.array([7, 7]))
    for _ in range(100):
        shown.update(frame.tobytes() for frame in frames(real))
        for player in real, env:
            act(player, [RIGHT, STAY])
    assert len(encoded) == len(set(encoded)) < 45
    assert shown <= set(encoded)


def test_a_push_moves_the_agent_without_ending_its_episode():
    env = started("heist", range(16))
    before, moving = env.position(), np.arange(16) > 3
    env.displace(moving, np.random.default_rng(0))
    moved = (env.position() != before).any(1)
    assert moved[moving].mean() > 0.5
    assert not moved[~moving].any()
    assert not env.observation[:, FRAME_SIZE:].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Procgen("coinrn"), "Did you mean coinrun"),
        (lambda: Procgen("coinrun", "extreme"), "easy, hard"),
        (lambda: started("coinrun", [-1]), "numbered from 0"),
        (lambda: act(started("coinrun", [1]), -1), "0 to 14"),
    ],
)
def test_what_would_abort_the_library_is_refused(call, message):
    with pytest.raises(rayexp.InputError, match=message):
        call()


@pytest.fixture
def empty_cache(monkeypatch):
    monkeypatch.setenv("RAYEXP_CACHE", "cache")
    Path("cache").mkdir()
    return procgen_setup.library.__wrapped__


def test_it_sets_itself_up_once_however_many_ask(empty_cache):
    script = "from rayexp.envs.procgen_setup import library; print(library()[1])"
    command = sys.executable, "-c", script
    racing = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    folders = {Path(process.communicate(timeout=200)[0].strip()) for process in racing}
    assert folders == {Path("cache/procgen-0.10.7/assets").resolve()}
    assert Path("cache/procgen-0.10.7/prebuilt/libenv.so").is_file()
    assert [path.name for path in Path("cache").iterdir() if path.is_dir()] == ["procgen-0.10.7"]
    shutil.rmtree("cache")


def test_another_wheel_is_refused(empty_cache):
    Path("cache/procgen-0.10.7-mine.whl").write_bytes(b"other")
    with pytest.raises(rayexp.InputError, match="SHA-256"):
        empty_cache()
    assert not Path("cache/procgen-0.10.7").exists()


def test_without_an_index_one_line_says_what_to_do(empty_cache, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    command = sys.executable, "-m", "rayexp", "train", "coinrun-ppo-gru", "workers=2"
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 2
    assert "pip download" in done.stderr.splitlines()[-1]
    assert [path.name for path in Path().iterdir()] == ["cache"]


def test_another_platform_is_named(empty_cache, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(rayexp.InputError, match="x86_64, and this is Linux aarch64"):
        empty_cache()
