"""The spiking network's equations in plain, dense NumPy: a peer to time, and the tests' oracle.

It shares no code with the simulator. `W[i, j]` is the weight from `j` to `i`.
"""

import numpy as np


def scaled(matrix, row_sum):
    sums = np.abs(matrix).sum(1, keepdims=True)
    return matrix * np.where(sums > 1e-4, row_sum / np.maximum(sums, 1e-30), 1).astype(matrix.dtype)


class DenseNetwork:
    """`noise()` gives a standard normal for each neuron. `dynamics` is for a published Phase A."""

    def __init__(self, matrices, cues, settings, noise, dynamics=None, dtype=np.float64):
        self.settings, self.noise, self.dtype = settings, noise, dtype
        self.physics = dynamics or settings.physics
        self.mode = "spike" if dynamics else settings.physics.activity
        self.w = {name: np.array(matrix, dtype) for name, matrix in matrices.items()}
        self.w["W_attr"] = scaled(self.w["W_attr"], self.physics.w_attr)
        for name in "W_next", "W_prev":
            self.w[name] = scaled(self.w[name], settings.physics.w_next)
        self.drives = cues.astype(dtype) @ scaled(self.w["W_in"], self.physics.w_in).T
        self.spikes = []
        self.reset()

    def reset(self):
        self.v, self.s, self.r, self.refractory = np.zeros((4, len(self.w["W_attr"])), self.dtype)

    @property
    def activity(self):
        return self.s if self.mode == "spike" else self.r

    def step(self, recurrent, drive=0, gain=1):
        physics, beta = self.physics, self.settings.physics.beta
        a, threshold = self.activity, gain * physics.v_th
        u = physics.alpha * self.v + recurrent @ a + drive - gain * physics.k_inhib * a.sum() / 200
        u += self.settings.network.noise * self.noise()
        ready = self.refractory == 0
        fired = ready & (u >= threshold)
        self.s, self.v = fired.astype(self.dtype), u * (ready & ~fired)
        goal = np.clip(u / threshold, 0, 1) if self.mode == "ema_voltage" else self.s
        self.r = np.where(ready, (1 - beta) * self.r + beta * goal, self.r)
        self.refractory = np.where(fired, 2, np.maximum(self.refractory - 1, 0))
        self.spikes.append(fired)
        return self.activity

    def hold(self, steps, drive=0):
        return [self.step(self.w["W_attr"], drive) for _ in range(steps)]

    def imprint(self, symbol):
        """One showing of Phase A."""
        w, rate, published = self.w, self.settings.training.eta_attr, self.settings.published
        self.reset()
        history = []
        for _ in range(40):
            before = self.activity
            history += self.hold(1, self.drives[symbol])
            if published:
                w["W_attr"] += rate * np.outer(history[-1], before) * w["attr_mask"]
        if not published:
            cued = np.mean(history[-10:], 0)
            w["W_attr"] += rate * np.outer(cued, cued) * w["attr_mask"]
        w["W_attr"] = scaled(w["W_attr"], self.physics.w_attr)
        history += self.hold(20)
        y = np.mean(history if published else history[-10:], 0)
        share = (0.05 if published else 0.2) if w["prototypes"][symbol].any() else 1
        w["prototypes"][symbol] += share * (y - w["prototypes"][symbol])
        self.teach_readout(y, symbol)

    def transition(self, start, direction=1, *, reset=True, wait=0, learn=True):
        """One transition. Returns the answer."""
        w, timing, name = self.w, self.settings.transition, "W_next" if direction > 0 else "W_prev"
        target = (start + direction) % len(self.drives)
        if reset:
            self.reset()
        history = self.hold(40, self.drives[start]) + self.hold(timing.settle_steps + wait)
        before = np.mean(history[-10:], 0)
        gated = 0.3 * w["W_attr"] + 2.5 * w[name]
        if timing.displacement:
            shift = np.eye(len(gated), k=-20 * direction)
            if self.settings.network.topology == "ring":
                shift = np.roll(np.eye(len(gated)), 20 * direction, 0)
            gated += timing.displacement * shift
        history = [self.step(gated, gain=0.8) for _ in range(timing.gate_steps)]
        history += self.hold(timing.free_steps)

        scored = slice(*timing.span(timing.eval_window))
        y = np.mean(history[scored], 0)
        if self.settings.published:
            answer = np.argmax(w["W_out"] @ y)
        elif np.sum(self.spikes[-len(history) :][scored], 1).mean() < 1:
            answer = -1
        else:
            answer = np.argmax(w["prototypes"] @ y / np.linalg.norm(w["prototypes"], axis=1))
        if learn:
            y = np.mean(history[slice(*timing.span(timing.learn_window))], 0)
            change = np.outer(w["prototypes"][target] - y, before) * w["next_mask"]
            moved = w[name] + self.settings.training.eta_trans * change
            w[name] = scaled(moved, self.settings.physics.w_next)
            self.teach_readout(y, target)
        return answer

    def teach_readout(self, y, target):
        error = (np.arange(len(self.drives)) == target) - self.w["W_out"] @ y
        self.w["W_out"] += self.settings.training.eta_out * np.outer(error, y)
