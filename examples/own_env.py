"""Train on a Gymnasium environment of your own, with memory kept between its episodes."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import rayexp

MOVES = np.array([[0, 1], [0, -1], [-1, 0], [1, 0]])


class HiddenGoal(gymnasium.Env):
    """A 7 by 7 room. The seed places the start and a goal, which is seen only from near by."""

    observation_space, action_space = Box(-1, 1, (4,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(49, 2, replace=False)
        self.place, self.goal = np.column_stack(divmod(cells, 7)) - 3
        return self.observe(), {}

    def step(self, action):
        self.place = (self.place + MOVES[action]).clip(-3, 3)
        found = bool((self.place == self.goal).all())
        return self.observe(), 1.0 if found else -0.02, found, False, {}

    def observe(self):
        way = self.goal - self.place
        return np.concatenate([self.place, way * (abs(way).max() < 3)], dtype=np.float32) / 3


if __name__ == "__main__":
    task = {"id": "own_env:HiddenGoal", "timeout": 30, "memory": "kept", "solved": "terminated"}
    ppo = {"trials": 64, "trial_steps": 64, "episodes": 3, "epochs": 4, "reward_scale": 1}
    run = rayexp.train("cartpole-ppo-gru", {"env": task, "ppo": ppo})
    print(rayexp.analyze(run, overrides={"env.position": "place"})["alignment"].mean_held_out)
