"""`python -m benchmarks.counted WORDS` is `rayexp WORDS`, and notes the arithmetic that it does.

It counts the multiply-adds of a policy's steps and drives, in this process and in Ray Data's.
Each process keeps its total in a file under the folder `COUNTS`.
"""

import os
from functools import cache, partial
from pathlib import Path

import numpy as np


def multiply_adds(policy):
    """Of one step, with its frame encoder's."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from rayexp.custom_models.vision import FRAME_SIZE, FrameEncoder

    seen = 0
    if isinstance(policy.encoder, FrameEncoder):
        with FlopCounterMode(display=False) as counter:
            policy.encoder(torch.zeros(1, FRAME_SIZE, requires_grad=True))
        seen = counter.get_total_flops() // 2
    return seen + _matrices(policy.on_features())


def _matrices(module):
    return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)


@cache
def install(folder):
    from rayexp.custom_models import agent, drives, vision

    total = np.memmap(Path(folder, str(os.getpid())), np.float64, "w+", shape=1).view(np.ndarray)

    def count(kind, method, each, times):
        real = getattr(kind, method)

        def counted(self, *arguments):
            if not hasattr(self, "each"):
                self.each = each(self)
            total[0] += self.each * times(self, *arguments)
            return real(self, *arguments)

        setattr(kind, method, counted)

    def frame(sight):
        from rayexp.custom_models.policy import Policy

        seeing = Policy(vision.FRAME_SIZE, 1, vision="small", encoder_size=sight.size)
        return multiply_adds(seeing) - _matrices(seeing.on_features())

    count(
        agent.Agent,
        "step",
        lambda a: _matrices(a.policy),
        lambda a, s, o, rows: np.count_nonzero(rows),
    )
    count(vision.Sight, "__call__", frame, lambda _, frames: len(frames))
    count(
        *(drives.Driver, "trip", lambda driver: _matrices(driver.policy.core)),
        lambda driver, _, drive, periods=1: driver.periods[drive].sum() * periods,
    )


def counting(folder, work, shard):
    install(folder)
    return work(shard)


def main():
    from benchmarks import counted  # under this name, workers can import it
    from rayexp import cli, laboratory

    def spread(config, on_ray, stack, work, shards, real=laboratory._spread):
        return real(config, on_ray, stack, partial(counted.counting, folder, work), shards)

    counted.install(folder := os.environ["COUNTS"])
    laboratory._spread = spread
    cli.main()


if __name__ == "__main__":
    main()
