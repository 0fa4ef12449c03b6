"""Learn a kernel width for each column, by descending GDA's loss on held-out rows.

The classes are two rings in the first two columns; the other six are noise.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import make_circles

from jdimred.core import gda


def main():
    rings, y = make_circles(600, noise=0.1, factor=0.5, random_state=0)
    x = np.hstack([rings, np.random.default_rng(0).standard_normal((600, 6))]).astype(np.float32)
    train, tune, test = slice(150), slice(150, 300), slice(300, 600)

    def fit(log_gamma):
        return gda.fit(x[train], y[train], n_classes=2, gamma=jnp.exp(log_gamma))

    def loss(log_gamma):
        return -gda.predict_log_proba(fit(log_gamma), x[tune])[jnp.arange(150), y[tune]].mean()

    optimizer = optax.adam(0.2)

    @jax.jit
    def step(log_gamma, state):
        updates, state = optimizer.update(jax.grad(loss)(log_gamma), state)
        return optax.apply_updates(log_gamma, updates), state

    start = log_gamma = jnp.full(8, np.log(1 / x.var(0).sum()))
    state = optimizer.init(start)
    for _ in range(60):
        log_gamma, state = step(log_gamma, state)
    before, after = (np.mean(gda.predict(fit(g), x[test]) == y[test]) for g in (start, log_gamma))
    print("gamma:", np.exp(log_gamma).round(3))
    print(f"Test accuracy: {before:.3f} with one width, {after:.3f} with learnt widths")
    return before, after


if __name__ == "__main__":
    main()
