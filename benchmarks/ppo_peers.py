"""The PPO benchmark for its peers. Both get our batched maze, and one LSTM for both heads."""

from itertools import count

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.timing import median_rate
from rayexp.cluster import connected
from rayexp.envs.levels import pick_levels
from rayexp.envs.maze import Maze

ITERATIONS = 3


class VectorMaze(gymnasium.vector.VectorEnv):
    """Trials in lockstep, which restart on the step after their last."""

    def __init__(self, config):
        self.num_envs, self._steps = config["num_envs"], config["steps"]
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self._maze, self._batches, self._all = Maze(), count(), np.ones(self.num_envs, bool)
        self.single_observation_space, self.single_action_space = Box(0, 1, (14,)), Discrete(4)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, **_):
        self._maze.start(pick_levels("train", self.num_envs, next(self._batches)))
        return self._maze.observation.copy(), {}

    def step(self, actions):
        if self._maze.tally.steps[0] == self._steps:
            return self.reset()[0], np.zeros(self.num_envs), ~self._all, ~self._all, {}
        reward = self._maze.step(np.asarray(actions, np.int64), self._all).reward
        cut = self._maze.tally.steps == self._steps
        return self._maze.observation.copy(), reward, ~self._all, cut, {}


class SB3Maze(VecEnv):
    def __init__(self, config):
        self._env = env = VectorMaze(config)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self._env.reset()[0]

    def step_async(self, actions):
        self._actions = actions

    def step_wait(self):
        observation, reward, _, cut, _ = self._env.step(self._actions)
        return self.reset() if cut[0] else observation, reward, cut, [{} for _ in cut]

    def get_attr(self, *_):
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = get_attr


def rllib(config, runners):
    ppo = config.ppo
    model = DefaultModelConfig(
        use_lstm=True,
        lstm_cell_size=config.model.hidden_size,
        max_seq_len=ppo.length,
        fcnet_hiddens=[14],  # it needs a layer here, so it gets one as narrow as the observation
        vf_share_layers=True,
    )
    settings = (
        PPOConfig()
        # RLlib appends a step to each trial, so one fewer leaves it no padding to train on.
        .environment(VectorMaze, env_config={"steps": ppo.trial_steps - 1})
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=ppo.trials // max(runners, 1),
            gym_env_vectorize_mode="vector_entry_point",
        )
        .rl_module(model_config=model)
        .training(
            train_batch_size_per_learner=ppo.batch_steps - ppo.trials,
            minibatch_size=ppo.batch_steps // ppo.minibatches,
            num_epochs=ppo.epochs,
            use_kl_loss=False,
            grad_clip=ppo.max_gradient_norm,
        )
        .reporting(log_gradients=False)
    )
    with connected(runners):
        algorithm = settings.build_algo()
        return median_rate(
            lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"], ITERATIONS
        )


def sb3(config, threads):
    ppo = config.ppo
    torch.set_num_threads(threads)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        SB3Maze({"num_envs": ppo.trials, "steps": ppo.trial_steps}),
        n_steps=ppo.trial_steps,
        batch_size=ppo.batch_steps // ppo.minibatches,
        n_epochs=ppo.epochs,
        device="cpu",
        policy_kwargs={
            "lstm_hidden_size": config.model.hidden_size,
            "net_arch": [],
            "shared_lstm": True,
            "enable_critic_lstm": False,
        },
    )

    def iterate():
        model.learn(ppo.batch_steps, reset_num_timesteps=False)
        return ppo.batch_steps

    return median_rate(iterate, ITERATIONS)
