"""A recurrent policy: an optional input layer, a core and a linear head."""

import torch
from torch import Tensor, nn

from rayexp.custom_models.cores import CellCore, Core
from rayexp.custom_models.mamba import MambaCore


class Policy(nn.Module):
    """Calling it takes one step: `policy(state, observation) -> (readings, state)`.

    `readings[..., :action_count]` are the logits. With a `critic`, the last one is the value.
    """

    def __init__(
        self,
        observation_size: int,
        action_count: int,
        *,
        core: str = "gru",
        hidden_size: int = 128,
        encoder_size: int = 0,
        memory_bias: float = 0.0,
        critic: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.action_count = action_count
        features = encoder_size or observation_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layers = [nn.Linear(observation_size, features), nn.ReLU()] if encoder_size else []
            self.encoder = nn.Sequential(*layers)
            self.core: Core = (
                MambaCore(features, hidden_size)
                if core == "mamba"
                else CellCore(core, features, hidden_size, memory_bias)
            )
            self.head = nn.Linear(hidden_size, action_count + critic)

    @property
    def input_weight(self) -> str:
        """The name of the matrix that reads the observation."""
        return next(name for name, _ in self.named_parameters())

    def initial_state(self, batch: int) -> Tensor:
        return self.head.weight.new_zeros(batch, self.core.state_size)

    def forward(self, state: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.core(state, self.encoder(observation))
        return self.head(output), state

    def scan(self, state: Tensor, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The readings for `[batch, time, features]` observations, and the last state."""
        return self.core.read(state, self.encoder(observations), self.head)
