"""Train a GRU to hold three bits (Sussillo and Barak, 2013), and find its eight attractors."""

import torch
from torch import nn

import rayexp


def flips(batch, steps=50):
    """Rare pulses of -1 or 1 on three channels, and the last pulse that each has had."""
    pulses = (2.0 * torch.randint(2, (steps, batch, 3)) - 1) * (torch.rand(steps, batch, 3) < 0.1)
    pulses[0] = 2.0 * torch.randint(2, (batch, 3)) - 1
    times = (torch.arange(steps)[:, None, None] * (pulses != 0)).cummax(0).values
    return pulses, pulses.gather(0, times)


torch.manual_seed(0)
gru, head = nn.GRU(3, 16), nn.Linear(16, 3)
optimizer = torch.optim.Adam([*gru.parameters(), *head.parameters()], 0.02)
for _ in range(300):
    pulses, bits = flips(32)
    optimizer.zero_grad()
    (head(gru(pulses)[0]) - bits).square().mean().backward()
    optimizer.step()

gru, head = gru.double().requires_grad_(False), head.double().requires_grad_(False)
visited = gru(flips(16)[0].double())[0].flatten(0, 1)[::3]
found = rayexp.fixed_points(
    lambda state, pulse: gru(pulse[None], state[None])[0][0],
    visited + 0.5 * torch.randn_like(visited),
    torch.zeros(3).double(),
)
print(f"{found.stable.sum()} stable and {(found.fixed & ~found.stable).sum()} unstable points")
print(head(found.states[found.stable]).round().int().tolist())
