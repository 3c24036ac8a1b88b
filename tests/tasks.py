"""Small Gymnasium environments and cores with known answers."""

import itertools

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from torch import nn


class Corridor(gymnasium.Env):
    """Action 1 walks towards a goal that is 2 to 5 cells away."""

    observation_space, action_space = Box(0, 9, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = [0, 0], int(self.np_random.integers(2, 6))
        return self.observe(), {}

    def step(self, action):
        self.place = [self.place[0] + action, 0]
        found = self.place[0] == self.goal
        return self.observe(), float(found), found, False, {"is_success": found}

    def observe(self):
        return np.array([self.place[0], self.goal], np.float32)


class Noisy(Corridor):
    def observe(self):
        return super().observe() + np.random.default_rng().random(2, np.float32)


class Ageing(Corridor):
    """A new one replays a level, but a used one doesn't."""

    def __init__(self):
        self.resets = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed + next(self.resets))


class FourSteps(Corridor):
    def step(self, action):
        self.place[0] += 1
        return self.observe(), 0.0, False, self.place[0] == 4, {}


class Mixed(Corridor):
    """A picture, channels first, among every other kind of observation."""

    observation_space = Dict(
        picture=Box(0, 255, (3, 20, 24), np.uint8),
        mission=Text(5),
        rest=Tuple([Discrete(7, start=-1), MultiDiscrete([2, 6]), Box(0, 9, (2,))]),
    )

    def observe(self):
        picture = np.full((3, 20, 24), 40 * self.place[0], np.uint8)
        rest = self.place[0] - 1, np.array([1, self.goal]), super().observe()
        return {"picture": picture, "mission": "walk", "rest": rest}


class Echo(gymnasium.Env):
    """It shows the last action, for three steps. Actions are from -4 to 4."""

    observation_space, action_space = Box(-4, 4, (1,)), Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.clock += 1
        return action, -float(abs(action[0] - 2)), False, self.clock == 3, {}


class Linear(nn.Module):
    """h <- keep * h + gain * input + offset, which is also the output."""

    def __init__(self, keep, gain, offset=0.0, first=0.0, outputs=1):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([keep, gain, offset]))
        self.first, self.outputs = first, outputs

    def initial_state(self, batch):
        return torch.full((batch, 1), self.first)

    def forward(self, inputs, state):
        keep, gain, offset = self.weights
        state = keep * state + gain * inputs[:, :1].float() + offset
        return state * torch.arange(1, self.outputs + 1), state


class Counter(Linear):
    def __init__(self, input_size, hidden_size):
        super().__init__(1.0, 0.0, 1.0, first=0.5)


class Stacked(nn.Module):
    """Its state has the batch on its second axis, and no `initial_state`."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, 2, dropout=0.5)

    def step(self, inputs, state):
        outputs, state = self.lstm(inputs[None], state)
        return outputs[0], state
