"""A driven GRU in torch and in JAX. Each function gives `advance(states, periods)`.

States go in tiles that stay in the cache. With `split`, each core takes its own tiles; otherwise
the library spreads each tile over the cores.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from joblib import cpu_count


def with_torch(core, observations, tile, split):
    cell = torch.nn.GRUCell(observations.shape[1], core.output_size)
    cell.load_state_dict(core.state_dict())
    inputs = torch.from_numpy(observations)[:, None].repeat(1, tile, 1)
    torch.set_num_threads(1 if split else cpu_count())
    pool = ThreadPoolExecutor(cpu_count() if split else 1)

    def advance(states, periods):
        @torch.inference_mode()
        def work(h):
            steps = inputs[:, : len(h)].unbind()
            for _ in range(periods):
                for x in steps:
                    h = cell(x, h)
            return h

        return torch.cat(list(pool.map(work, torch.from_numpy(states).split(tile))))

    return advance


def with_jax(core, observations, tile, split):
    devices = cpu_count() if split else 1
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
    import jax
    import jax.numpy as jnp

    w_ih, w_hh, b_ih, b_hh = (weight.numpy() for weight in core.parameters())
    projected, recurrent = observations @ w_ih.T + b_ih, np.ascontiguousarray(w_hh.T)

    def step(h, x):
        (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3), jnp.split(h @ recurrent + b_hh, 3, 1)
        reset, keep = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        candidate = jnp.tanh(xn + reset * hn)
        return candidate + keep * (h - candidate), None

    @jax.jit
    def work(h, periods):
        return jax.lax.fori_loop(0, periods, lambda _, h: jax.lax.scan(step, h, projected)[0], h)

    def advance(states, periods):
        tiles = np.pad(states, ((0, -len(states) % tile), (0, 0))).reshape(-1, tile, len(recurrent))

        def share(k):
            device = jax.devices()[k]
            return [np.asarray(work(jax.device_put(h, device), periods)) for h in tiles[k::devices]]

        ends = np.empty_like(tiles)
        for k, part in enumerate(pool.map(share, range(devices))):
            ends[k::devices] = np.reshape(part, (-1, *tiles.shape[1:]))
        return ends.reshape(-1, len(recurrent))[: len(states)]

    pool = ThreadPoolExecutor(devices)
    return advance
