"""The PPO benchmark for its peers. They get our environments, and one LSTM for both heads."""

from itertools import count

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.models.torch.primitives import TorchCNN
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.timing import median_rate
from rayexp.cluster import connected
from rayexp.custom_models.vision import FRAME
from rayexp.envs.levels import pick_levels
from rayexp.policies import RunPolicy, make_env

ITERATIONS = 3


class VectorTrials(gymnasium.vector.VectorEnv):
    """Trials in lockstep, which restart on the step after their last."""

    def __init__(self, config):
        self.num_envs, self._steps = config["num_envs"], config["steps"]
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self._env, self._batches = make_env(config["env"]), count()
        self._all, frames = np.ones(self.num_envs, bool), hasattr(self._env, "game")
        self.single_observation_space = Box(0, 255, FRAME, np.uint8) if frames else Box(0, 1, (14,))
        self.single_action_space = Discrete(self._env.action_count)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, **_):
        self._env.start(pick_levels("train", self.num_envs, next(self._batches)))
        return self._seen(), {}

    def step(self, actions):
        if self._env.tally.steps[0] == self._steps:
            return self.reset()[0], np.zeros(self.num_envs), ~self._all, ~self._all, {}
        reward = self._env.step(np.asarray(actions, np.int64), self._all).reward
        cut = self._env.tally.steps == self._steps
        return self._seen(), reward, ~self._all, cut, {}

    def _seen(self):
        return self._env.observation.reshape(self.observation_space.shape).copy()


class SB3Maze(VecEnv):
    def __init__(self, config):
        self._env = env = VectorTrials(config)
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


class ByteModule(DefaultPPOTorchRLModule):
    """RLlib's default, with frames made floats at the last moment, which spares it much copying."""

    def setup(self):
        super().setup()
        for module in self.modules():
            if isinstance(module, TorchCNN):
                module.register_forward_pre_hook(lambda _, frames: frames[0] / 128 - 1)


def rllib(config, runners):
    ppo = config.ppo
    model = DefaultModelConfig(
        use_lstm=True,
        lstm_cell_size=config.model.hidden_size,
        max_seq_len=ppo.length,
        fcnet_hiddens=[14],  # it needs a layer here, so it gets one as narrow as the observation
        vf_share_layers=True,
        conv_filters=_filters(config) if config.game else None,
    )
    settings = (
        PPOConfig()
        # RLlib appends a step to each trial, so one fewer leaves it no padding to train on.
        .environment(VectorTrials, env_config={"env": config.env, "steps": ppo.trial_steps - 1})
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=ppo.trials // max(runners, 1),
            gym_env_vectorize_mode="vector_entry_point",
        )
        .rl_module(rl_module_spec=RLModuleSpec(ByteModule), model_config=model)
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


def _filters(config):
    layers = RunPolicy(config).encoder.layers
    convolutions = [layer for layer in layers if isinstance(layer, torch.nn.Conv2d)]
    return [[c.out_channels, c.kernel_size[0], c.stride[0], "valid"] for c in convolutions]


def sb3(config, threads):
    ppo = config.ppo
    torch.set_num_threads(threads)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        SB3Maze({"env": config.env, "num_envs": ppo.trials, "steps": ppo.trial_steps}),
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
