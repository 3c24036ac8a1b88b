"""A recurrent policy: an optional encoder, a core and a linear head."""

from collections.abc import Callable
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from rayexp.custom_models.cores import CellCore, Core
from rayexp.custom_models.mamba import MambaCore
from rayexp.custom_models.vision import FRAME_SIZE, FrameEncoder, Vision

_FIRST_LOG_STD = -0.5


class Policy(nn.Module):
    """Calling it takes one step: `policy(state, observation) -> (readings, state)`.

    `readings[..., :action_count]` are the logits, or the means of `continuous` actions. With a
    `critic`, the last one is the value. `core` is a name, or makes a core from two sizes.
    With `vision`, an observation begins with a frame, of which `encoder_size` features are taken.
    """

    def __init__(
        self,
        observation_size: int,
        action_count: int,
        *,
        core: str | Callable[[int, int], Core] = "gru",
        hidden_size: int = 128,
        vision: Vision | None = None,
        encoder_size: int = 0,
        memory_bias: float = 0.0,
        critic: bool = False,
        continuous: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.action_count, self.draws = action_count, action_count if continuous else 1
        features = encoder_size or observation_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder: nn.Module = nn.Sequential()
            if vision:
                self.encoder = FrameEncoder(vision, encoder_size)
                features += observation_size - FRAME_SIZE
            elif encoder_size:
                self.encoder = nn.Sequential(nn.Linear(observation_size, features), nn.ReLU())
            if not isinstance(core, str):
                self.core = core(features, hidden_size)
            elif core == "mamba":
                self.core = MambaCore(features, hidden_size)
            else:
                self.core = CellCore(core, features, hidden_size, memory_bias)
            self.head = nn.Linear(self.core.output_size, action_count + critic)
        self.continuous, spread = continuous, torch.full([action_count], _FIRST_LOG_STD)
        self.log_std = nn.Parameter(spread) if continuous and critic else None

    @property
    def input_weight(self) -> str:
        """The name of the matrix that reads the observation."""
        return next(name for name, _ in self.named_parameters())

    def on_features(self) -> Self:
        """A frozen copy. If this policy sees frames, the copy reads its encoder's output."""
        copy = deepcopy(self).requires_grad_(False)
        if isinstance(copy.encoder, FrameEncoder):
            copy.encoder = nn.Sequential()
        return copy

    def initial_state(self, batch: int) -> Tensor:
        return self.core.initial(batch)

    def forward(self, state: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.core(state, self.encoder(observation))
        return self.head(output), state

    def scan(self, state: Tensor, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The readings for `[batch, time, features]` observations, and the last state."""
        return self.core.read(state, self.encoder(observations), self.head)
