"""What can be known about Procgen without loading it."""

from typing import Literal

Game = Literal[
    "bigfish",
    "bossfight",
    "caveflyer",
    "chaser",
    "climber",
    "coinrun",
    "dodgeball",
    "fruitbot",
    "heist",
    "jumper",
    "leaper",
    "maze",
    "miner",
    "ninja",
    "plunder",
    "starpilot",
]
Mode = Literal["easy", "hard"]

LONGEST_EPISODE = 6000  # Bigfish's limit; most games end after 1,000 steps
