"""The ES benchmark's work, written for evosax on JAX: one compiled generation."""


import jax
import jax.numpy as jnp


def play(weights, windows, start, goal, shortest, free_cells, *, size, steps, episodes):
    """One member's mean `adaptation` fitness on its mazes."""
    count = len(start)
    trial = jnp.arange(count)
    moves, target_bits = jnp.array([-size, size, -1, 1]), jnp.array([1, 7, 3, 5])

    def step(carry, _):
        h, cell, action, arrived, clock, goals, later, seen = carry
        window = windows[trial, cell]
        walls = (window[:, None] >> jnp.arange(9)) & 1
        inputs = jnp.concatenate([walls, jax.nn.one_hot(action, 4), arrived[:, None]], 1)
        x = jnp.split(inputs @ weights["w_ih"] + weights["b_ih"], 3, 1)
        r = jnp.split(h @ weights["w_hh"] + weights["b_hh"], 3, 1)
        reset, keep = jax.nn.sigmoid(x[0] + r[0]), jax.nn.sigmoid(x[1] + r[1])
        candidate = jnp.tanh(x[2] + reset * r[2])
        h = candidate + keep * (h - candidate)
        action = (h @ weights["head"] + weights["head_bias"]).argmax(1)
        cell += moves[action] * (~window >> target_bits[action] & 1)
        arrived, clock = cell == goal, clock + 1
        seen = seen.at[trial, cell].set(True)
        later += jnp.where(arrived & (goals > 0) & (goals < episodes), shortest / clock, 0)
        cell, clock = jnp.where(arrived, start, cell), jnp.where(arrived, 0, clock)
        return (h, cell, action, arrived, clock, goals + arrived, later, seen), None

    zeros = jnp.zeros(count, int)
    h, seen = jnp.zeros((count, len(weights["w_hh"]))), jnp.zeros(windows.shape, bool)
    carry = h, start, zeros - 1, zeros > 0, zeros, zeros, jnp.zeros(count), seen
    (*_, goals, later, seen), _ = jax.lax.scan(step, carry, length=steps)
    return jnp.where(goals > 0, 1 + 2 * later / (episodes - 1), seen.sum(1) / free_cells).mean()
