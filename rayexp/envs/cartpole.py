"""`rayexp/CartPoleNoVel-v0`: a task that needs memory, since the velocities are hidden."""

from typing import Any

from gymnasium import Env
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation


def without_velocities() -> Env[Any, Any]:
    env = CartPoleEnv()
    whole: Any = env.observation_space
    return TransformObservation(env, lambda seen: seen[::2], Box(whole.low[::2], whole.high[::2]))
