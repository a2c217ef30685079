"""Fits a photograph with a multi-resolution hash grid (Müller et al., 2022), in two ways.

The grid is one stack of tables, with a table for each level of detail, and the model is the same
both times. The photograph is scikit-learn's `china.jpg`, by danielbuechele, under CC BY 2.0.
Needs `scikit-learn` and `pillow`.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_sample_image

import optaxx

LEVELS, ROWS, WIDTH, HIDDEN, BATCH = 16, 2**18, 2, 64, 1024
CELLS = np.geomspace(16, 640, LEVELS, dtype=np.float32)  # Along one side, at each level.
CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.int32)

Params = dict[str, jax.Array]


def new_model() -> Params:
    keys = jax.random.split(jax.random.key(0), 3)
    init = jax.nn.initializers.lecun_normal()
    return {
        "grid": jax.random.uniform(keys[0], (LEVELS, ROWS, WIDTH), minval=-1e-4, maxval=1e-4),
        "hidden": init(keys[1], (LEVELS * WIDTH, HIDDEN)),
        "out": init(keys[2], (HIDDEN, 3)),
    }


def colours(params: Params, points: jax.Array) -> jax.Array:
    """Returns the colour at each point of the unit square."""
    scaled = points[:, None, None] * CELLS[None, :, None, None]
    corners = scaled.astype(jnp.int32) + CORNERS[None, None]  # [points, levels, 4, 2]
    shares = (1 - abs(scaled - corners)).prod(-1, keepdims=True)

    x, y = jnp.unstack(corners.astype(jnp.uint32), axis=-1)
    ids = (x ^ (y * np.uint32(2_654_435_761))) % ROWS
    levels = jnp.arange(LEVELS)[None, :, None]
    features = (shares * params["grid"][levels, ids]).sum(2)

    hidden = jax.nn.relu(features.reshape(len(points), -1) @ params["hidden"])
    return jax.nn.sigmoid(hidden @ params["out"])


def loss(params: Params, points: jax.Array, pixels: jax.Array) -> jax.Array:
    return jnp.mean((colours(params, points) - pixels) ** 2)


def train(mode: str, points: np.ndarray, pixels: np.ndarray, steps: int) -> tuple[Params, float]:
    """Returns the weights, and the median seconds of a step."""
    rate = optax.cosine_decay_schedule(0.02, steps)
    if mode == "dense":
        tx = optax.adam(rate, b2=0.99, eps=1e-12)
        step = optaxx.train_step(loss, tx)
    else:
        tx = optaxx.deferred_adam(rate, b2=0.99, eps=1e-12, stacked="grid")
        step = optaxx.train_step(loss, tx, sparse="grid")
    step = jax.jit(step, donate_argnums=(0, 1))

    params = new_model()
    state = tx.init(params)
    rng = np.random.default_rng(0)
    times = []
    for _ in range(steps):
        chosen = rng.integers(len(points), size=BATCH)
        start = time.perf_counter()
        params, state, *_ = step(params, state, points[chosen], pixels[chosen])
        jax.block_until_ready(params)
        times.append(time.perf_counter() - start)
    return optaxx.catch_up(params, state)[0], float(np.median(times))


def psnr(params: Params, points: np.ndarray, pixels: np.ndarray) -> float:
    """Returns the peak signal-to-noise ratio over the whole picture, in decibels."""
    found = jax.lax.map(lambda point: colours(params, point[None])[0], points, batch_size=8192)
    return float(-10 * jnp.log10(jnp.mean((found - pixels) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    image = load_sample_image("china.jpg")
    height, width, _ = image.shape
    pixels = image.reshape(-1, 3).astype(np.float32) / 255
    points = (np.indices((height, width), np.float32).reshape(2, -1).T + 0.5) / width
    print(f"A picture of {width} x {height}, and a grid of shape {(LEVELS, ROWS, WIDTH)}\n")
    print(f"{'Adam':10}{'PSNR, dB':>10}{'ms a step':>11}")
    for mode in ("dense", "deferred"):
        params, seconds = train(mode, points, pixels, steps)
        print(f"{mode:10}{psnr(params, points, pixels):10.2f}{seconds * 1e3:11.1f}")


if __name__ == "__main__":
    main()
