"""Train a small encoder so that LDA separates its outputs: three classes in a spiral."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jdimred.core import lda


def encode(layers, x):
    return jnp.tanh(x @ layers["first"] + layers["bias"]) @ layers["second"]


def main():
    rng = np.random.default_rng(0)
    y, radius = np.arange(900) % 3, rng.uniform(0.3, 2, 900)
    angle = 2.5 * radius + 2 * np.pi * y / 3 + 0.15 * rng.standard_normal(900)
    x = (radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])).astype(np.float32)
    train, test = slice(600), slice(600, 900)

    def fit(layers):
        return lda.fit(encode(layers, x[train]), y[train], n_classes=3)

    def loss(layers):
        # Each axis counts at most 1, so one well-separated class cannot take over the loss.
        return jnp.sum(1 / (1 + fit(layers).fisher_ratios))

    optimizer = optax.adam(0.03)

    @jax.jit
    def step(layers, state):
        updates, state = optimizer.update(jax.grad(loss)(layers), state)
        return optax.apply_updates(layers, updates), state

    shapes = {"first": (2, 32), "bias": (32,), "second": (32, 4)}
    start = layers = {
        name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }
    state = optimizer.init(start)
    for _ in range(500):
        layers, state = step(layers, state)
    before, after = (
        np.mean(lda.predict(fit(own), encode(own, x[test])) == y[test]) for own in (start, layers)
    )
    print(f"Test accuracy: {before:.3f} with a random encoder, {after:.3f} with the trained one")
    return before, after


if __name__ == "__main__":
    main()
