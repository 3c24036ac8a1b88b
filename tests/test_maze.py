import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

import rayexp
from rayexp.custom_models.loop import Loop
from rayexp.custom_models.policy import Policy
from rayexp.envs.levels import SPLITS, pick_levels
from rayexp.envs.maze import Maze
from rayexp.studies.evaluation import maze_scores

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
ONE = np.ones(1, bool)


def started(levels, **settings):
    maze = Maze(**settings)
    maze.start(np.asarray(levels))
    return maze


def distances_to_goal(maze, trial=0):
    cells = np.argwhere(np.ones((maze.size, maze.size)))
    free = ~maze.walls()[trial].ravel()
    steps = (np.abs(cells[:, None] - cells).sum(2) == 1) & free & free[:, None]
    goal = maze.goal()[trial] @ [maze.size, 1]
    return shortest_path(steps, indices=goal).reshape(maze.size, maze.size)


def best_action(maze):
    distances = np.pad(distances_to_goal(maze), 1, constant_values=np.inf)
    return distances[tuple((maze.position()[0] + MOVES + 1).T)].argmin(keepdims=True)


@given(seed=st.integers(0, 999), size=st.integers(3, 16), density=st.sampled_from([0, 0.15, 0.3]))
def test_mazes_are_connected_and_know_their_shortest_path(seed, size, density):
    maze = started(pick_levels("test", 3, seed), size=size, wall_density=density)
    for trial, walls in enumerate(maze.walls()):
        assert cv2.connectedComponents((~walls).astype(np.uint8), connectivity=4)[0] == 2
        assert 0 < maze.shortest()[trial] == distances_to_goal(maze, trial)[*maze.position()[trial]]
        assert maze.free_cells()[trial] == (~walls).sum()


def test_mazes_are_distributed_as_plain_rejection_sampling_gives():
    drawn = np.random.default_rng(0).random((60_000, 10, 10)) < 0.3
    kept = np.array(
        [w for w in drawn if cv2.connectedComponents(np.uint8(~w), connectivity=4)[0] == 2]
    )
    maze = started(pick_levels("train", 8000, 0))
    assert maze.walls().mean() == pytest.approx(kept.mean(), abs=0.003)
    assert np.abs(maze.walls().mean(0) - kept.mean(0)).max() < 0.04


def test_no_maze_is_in_two_splits_even_when_there_are_few():
    seen = []
    for split in SPLITS:
        maze = started(pick_levels(split, 3000, 0), size=3)
        rows = np.hstack([maze.walls().reshape(-1, 9), maze.position(), maze.goal()])
        seen.append({row.tobytes() for row in rows})
    assert len(set.union(*seen)) == sum(map(len, seen)) < 9000


@given(level=st.integers(0, 10**6), actions=st.lists(st.integers(0, 3), min_size=60, max_size=60))
def test_steps_follow_the_rules(level, actions):
    maze = started([level], size=4, timeout=25)
    walls, start = np.pad(maze.walls()[0], 1, constant_values=True), maze.position()[0]
    cell, clock = start, 0
    assert not maze.observation[0, 9:].any()
    for action in actions:
        outcome = maze.step(np.array([action]), ONE)
        cell = cell if walls[*(cell + MOVES[action] + 1)] else cell + MOVES[action]
        solved, clock = (cell == maze.goal()[0]).all(), clock + 1
        assert (outcome.solved[0], outcome.ended[0]) == (solved, solved or clock == 25)
        assert outcome.reward[0] == pytest.approx(solved * maze.shortest()[0] / 25)
        if outcome.ended[0]:
            cell, clock = start, 0
        window = walls[cell[0] : cell[0] + 3, cell[1] : cell[1] + 3]
        assert maze.observation[0].tolist() == [*window.ravel(), *np.eye(4)[action], solved]


def test_a_turn_rotates_the_window_and_the_moves_together():
    turn = Maze().turn()
    for action, (row, column) in enumerate(MOVES + 1):
        observation = np.zeros(14)
        observation[[3 * row + column, 9 + action]] = 1
        turned = observation[turn.observation]
        new_action = turned[9:13].argmax()
        assert turn.actions[new_action] == action != new_action
        assert turned[:9].argmax() == (MOVES[new_action] + 1) @ [3, 1]


def test_scores_of_a_scripted_agent():
    maze = started([5])
    shortest = maze.shortest()[0]
    into_wall = maze.observation[0, [1, 7, 3, 5]].argmax(keepdims=True)
    assert maze.observation[0, [1, 7, 3, 5]].any()

    def scores_after(waits, episodes):
        for _ in range(waits):
            maze.step(into_wall, ONE)
        for _ in range(episodes * shortest):
            maze.step(best_action(maze), ONE)
        return [values[0] for values in maze_scores(maze).values()]

    assert scores_after(shortest, 0) == [0, 0, 0]
    assert scores_after(0, 1) == [1, 0.5, 0]
    assert scores_after(3 * shortest, 1) == [1, 0.5, 0.25]
    assert scores_after(0, 1) == [1, 0.5, 1]
    assert scores_after(299, 0) == [1, 0.5, 1]
    assert scores_after(1, 0) == [1, 0.5, 0]


class Counter:
    """An agent whose state counts its steps, and that always takes action 0."""

    policy = Policy(14, 4, hidden_size=1)

    def step(self, state, observation, active):
        state[active] += 1
        return np.zeros((len(state), 4), np.float32)


@pytest.mark.parametrize(("forget", "expected"), [(False, range(12)), (True, [0, 1, 2, 3] * 3)])
def test_memory_lasts_a_trial_unless_failures_clear_it(forget, expected):
    for _ in range(2):
        loop = Loop(Counter(), Maze(timeout=4), np.array([5]), forget_failures=forget, episodes=3)
        incoming = []
        while loop.active[0]:
            incoming.append(loop.state.item())
            loop.step()
        assert incoming == list(expected)


def test_reaching_the_goal_never_clears_memory():
    maze = Maze()
    loop = Loop(
        Counter(), maze, np.array([5]), forget_failures=True, choose=lambda _: best_action(maze)
    )
    loop.run(60)
    assert maze.tally.goals[0] > 1
    assert loop.state.item() == 60


@pytest.mark.parametrize("feedback", [True, False])
def test_gymnasium_accepts_it(feedback):
    env = gymnasium.make("rayexp/Maze-v0", feedback=feedback, trial_steps=3)
    check_env(env.unwrapped)
    observation, _ = env.reset(options={"level": 7})
    assert np.array_equal(observation, started([7], feedback=feedback).observation[0])
    assert [env.step(1)[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]
    with pytest.raises(ValueError, match="action=4"):
        env.step(4)


@pytest.mark.parametrize("settings", [{"size": 63}, {"size": 40, "wall_density": 0.5}])
def test_a_maze_that_cannot_be_drawn_is_refused(settings):
    with pytest.raises(rayexp.InputError, match="size"):
        rayexp.Maze(**settings)
