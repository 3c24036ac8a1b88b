"""The ES benchmark's work for evosax on JAX: a compiled generation, sharded over the cores."""

from functools import partial
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from evosax.algorithms import Open_ES
from jax.sharding import Mesh, PartitionSpec

from benchmarks.timing import median_rate
from rayexp.envs.levels import pick_levels
from rayexp.envs.maze_layouts import draw_layouts
from rayexp.policies import RunPolicy
from rayexp.training.fitness import Scorer

GENERATIONS = 3
MEMBERS_AT_ONCE = None, 4, 16  # the fastest counts


def fitness(config, weights, windows, start, goal, shortest, free_cells):
    """One member's `adaptation`. It stops as soon as all of the member's trials have ended."""
    es, size = config.es, config.env.size
    episodes, patience = es.episodes or es.trial_steps + 1, es.patience or es.trial_steps + 1
    trial = jnp.arange(len(start))
    moves, target_bits = jnp.array([-size, size, -1, 1]), jnp.array([1, 7, 3, 5])
    w_ih, w_hh, head = (weights[k].T for k in ("core.weight_ih", "core.weight_hh", "head.weight"))

    def step(carry):
        t, active, h, cell, action, arrived, clock, idle, goals, later, seen = carry
        window = windows[trial, cell]
        walls = (window[:, None] >> jnp.arange(9)) & 1
        inputs = jnp.concatenate([walls, jax.nn.one_hot(action, 4), arrived[:, None]], 1)
        x = jnp.split(inputs @ w_ih + weights["core.bias_ih"], 3, 1)
        r = jnp.split(h @ w_hh + weights["core.bias_hh"], 3, 1)
        reset, keep = jax.nn.sigmoid(x[0] + r[0]), jax.nn.sigmoid(x[1] + r[1])
        candidate = jnp.tanh(x[2] + reset * r[2])
        h = candidate + keep * (h - candidate)
        action = (h @ head + weights["head.bias"]).argmax(1)
        cell += active * moves[action] * (~window >> target_bits[action] & 1)
        arrived, clock = active & (cell == goal), clock + 1
        idle = jnp.where(arrived | ((goals == 0) & ~seen[trial, cell]), 0, idle + 1)
        seen = seen.at[trial, cell].set(True)
        later += jnp.where(arrived & (goals > 0), shortest / clock, 0)
        cell, clock = jnp.where(arrived, start, cell), jnp.where(arrived, 0, clock)
        goals += arrived
        active &= (goals < episodes) & (idle < patience)
        return t + 1, active, h, cell, action, arrived, clock, idle, goals, later, seen

    zeros = jnp.zeros(len(start), int)
    h, seen = jnp.zeros((len(start), len(w_hh))), jnp.zeros(windows.shape, bool)
    carry = 0, zeros == 0, h, start, zeros - 1, zeros > 0, zeros, zeros, zeros, zeros * 0.0, seen
    *_, goals, later, seen = jax.lax.while_loop(
        lambda carry: (carry[0] < es.trial_steps) & carry[1].any(), step, carry
    )
    possible = episodes - 1 if es.episodes else es.trial_steps / shortest
    return jnp.where(goals > 0, 1 + 2 * later / possible, seen.sum(1) / free_cells).mean()


def mazes(config, generation):
    """The mazes of rayexp's pairs, in evosax's order: every member, and then every mirror."""
    es, env = config.es, config.env
    levels = pick_levels("train", es.population // 2 * es.trials, config.seed, generation)
    layouts = draw_layouts(np.tile(levels, 2), env.size, env.wall_density, 2**62)
    return [jnp.int32(a.reshape(es.population, es.trials, *a.shape[1:])) for a in layouts]


def rates(config, weights):
    """Trials per second for each way of batching members. Drawing the mazes isn't timed."""
    assert config.es.trial_steps < config.env.timeout, "this maze has no timeout"
    es = config.es.model_copy(update={"fixed_point": False})
    policy, scorer = RunPolicy(config), Scorer(config.model_copy(update={"es": es}))
    policy.load_state_dict({name: torch.from_numpy(weight) for name, weight in weights.items()})
    mean = scorer.tying.read(policy)
    index = {k: v.numpy() for k, v in scorer.tying.weights(torch.arange(len(mean))).items()}
    drawn = [mazes(config, generation) for generation in range(GENERATIONS + 1)]
    strategy = Open_ES(
        es.population,
        mean.numpy(),
        optimizer=optax.adam(es.learning_rate),
        std_schedule=optax.constant_schedule(es.sigma),
    )

    def rate(batch_size):
        def member(arguments):
            values, *layouts = arguments
            return fitness(config, {name: values[i] for name, i in index.items()}, *layouts)

        @partial(
            jax.shard_map,
            mesh=Mesh(jax.devices(), "members"),
            in_specs=PartitionSpec("members"),
            out_specs=PartitionSpec("members"),
            check_vma=False,
        )
        def score(*arguments):
            return jax.lax.map(member, arguments, batch_size=batch_size)

        @jax.jit
        def generation(key, state, layouts):
            members, state = strategy.ask(key, state, strategy.default_params)
            losses = -score(members, *layouts)
            return strategy.tell(key, members, losses, state, strategy.default_params)[0]

        # The two sides must be doing the same work: in float32, they score the same.
        seeds = scorer.noise.seeds(0, es.population // 2)
        members = scorer.noise.members(mean, es.sigma, seeds).numpy()
        theirs = jax.jit(score)(np.concatenate([members[0::2], members[1::2]]), *drawn[0])
        ours = scorer.score(mean.numpy(), es.sigma, 0, 0, seeds)[0].T.ravel()
        assert np.median(np.abs(theirs - ours)) < 1e-4, "the fitnesses differ"

        state = strategy.init(jax.random.key(0), mean.numpy(), strategy.default_params)
        state = jax.device_put(
            state, jax.NamedSharding(Mesh(jax.devices(), "members"), PartitionSpec())
        )
        numbers = count()

        def iterate():
            nonlocal state
            number = next(numbers)
            state = jax.block_until_ready(generation(jax.random.key(number), state, drawn[number]))
            return es.population * es.trials

        return median_rate(iterate, GENERATIONS)

    return {f"evosax, {size or 1} at once": rate(size) for size in MEMBERS_AT_ONCE}
