"""A slow, plain float64 model of the guards, accumulation and averaging.

Each part changes the weights in place when it is called with a microbatch. A gradient is a dict
whose values may be `None`. Parts that only report put their numbers into `shown`.
"""

import numpy as np


def norm_of(grads):
    return np.sqrt(sum(np.sum(g**2) for g in grads.values() if g is not None))


def overflows(norm):
    return not norm**2 < np.finfo(np.float32).max


def mapped(fn, grads):
    return {k: None if g is None else fn(g) for k, g in grads.items()}


class Momentum:
    """With a rate of `0.1 / (1 + steps)`, and L2 decay. Each call returns whether it stepped."""

    accumulates = False

    def __init__(self):
        self.velocity, self.steps = {}, 0

    def __call__(self, w, grads, weight, flush):
        for k, g in grads.items():
            if g is not None:
                self.velocity[k] = 0.5 * self.velocity.get(k, 0) + g + 0.1 * w[k]
                w[k] = w[k] - 0.1 / (1 + self.steps) * self.velocity[k]
        self.steps += 1
        return True

    def shown(self):
        return {"step": self.steps}


class Wrapper:
    def __init__(self, inner):
        self.inner, self.accumulates = inner, inner.accumulates

    def __call__(self, *call):
        return self.inner(*call)

    def shown(self):
        return self.inner.shown()


class Guard(Wrapper):
    def __call__(self, w, grads, weight, flush):
        exists = weight > 0 or not self.accumulates
        if exists and self.accepts(grads):
            return self.inner(w, self.unscaled(grads), weight, flush)
        if self.accumulates and (flush or not exists):
            return self.inner(w, mapped(np.zeros_like, grads), 0, flush)
        return False

    def unscaled(self, grads):
        return grads


class SkipNonfinite(Guard):
    skips = 0

    def accepts(self, grads):
        bad = overflows(norm_of(grads))
        self.skips += bad
        return not bad

    def shown(self):
        return self.inner.shown() | {"skipped_steps": self.skips}


class LossScale(SkipNonfinite):
    """It starts at 4, and doubles after 3 good steps, up to 64."""

    scale, good = 4, 0

    def accepts(self, grads):
        self.used = self.scale
        if not super().accepts(grads):
            self.scale, self.good = max(self.scale / 2, 1), 0
            return False
        self.good += 1
        if self.good == 3:
            self.scale, self.good = min(2 * self.scale, 64), 0
        return True

    def unscaled(self, grads):
        return mapped(lambda g: g / self.used, grads)

    def shown(self):
        return super().shown() | {"loss_scale": self.scale}


class SkipSpikes(Guard):
    """With a factor of 5, a history of 5 and a patience of 2."""

    mean = seen = highs = lows = bursts = spikes = 0

    def accepts(self, grads):
        if not all(np.isfinite(g).all() for g in grads.values() if g is not None):
            return False
        if (norm := norm_of(grads)) == 0:
            return True
        high = self.seen >= 1 and norm > 5 * self.mean
        if overflows(norm) or (high and self.highs < 2 and self.bursts < 8):
            self.bursts = min(self.bursts + (self.highs == 0), 8)
            self.spikes, self.highs, self.lows = self.spikes + 1, self.highs + 1, 0
            return False
        self.highs, self.lows = 0, self.lows + 1 if self.seen >= 5 and 5 * norm < self.mean else 0
        self.seen += 1
        if high:
            self.mean, self.seen, self.bursts = norm, min(self.seen, 5), 0
            return True
        if self.lows == 0 or self.lows > 5:
            self.mean += (norm - self.mean) / min(self.seen, 5)
        if self.seen > 5 and self.seen % 5 == 0:
            self.bursts = max(self.bursts - 1, 0)
        return True

    def shown(self):
        return self.inner.shown() | {"skipped_spikes": self.spikes}


class Accumulate(Wrapper):
    def __init__(self, inner, every):
        self.inner, self.every, self.window, self.accumulates = inner, every, [], True

    def __call__(self, w, grads, weight, flush):
        self.window.append((weight, grads))
        if not flush and len(self.window) < self.every:
            return False
        real, self.window = [(x, g) for x, g in self.window if x > 0], []
        total = sum(x for x, _ in real)
        if not real:
            return False
        means = {}
        for k in w:
            mean = np.asarray(
                sum((x / total * g[k] for x, g in real if g[k] is not None), 0 * w[k])
            )
            means[k] = None if grads[k] is None and not mean.any() else mean
        return self.inner(w, means, total, flush)

    def shown(self):
        return self.inner.shown() | {"microbatches": len(self.window)}


class Average(Wrapper):
    """With a decay of 0.75."""

    value = None

    def __call__(self, w, *call):
        before = dict(w)
        if stepped := self.inner(w, *call):
            self.value = {k: 0.75 * x + 0.25 * w[k] for k, x in (self.value or before).items()}
        return stepped
