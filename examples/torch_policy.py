"""Analyse any torch module that has a step function. This one is untrained."""

from torch import nn

import rayexp


class Controller(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, num_layers=2), nn.Linear(8, 1)

    def step(self, observation, state):
        latent, state = self.lstm(observation[None], state)
        return self.head(latent[0]), state


settings = {"env.memory": "kept", "env.timeout": 50, "levels": 16}
found = rayexp.analyze(Controller(), "Pendulum-v1", settings, only="cycles,stability")
print(found["stability"].median_multiplier)
