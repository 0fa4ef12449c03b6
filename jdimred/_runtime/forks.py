"""A forked child has none of JAX's threads, so a compiled call there would wait forever."""

import os

from jax.extend.backend import get_backend

_had_threads = _lost_threads = False


def _before() -> None:
    """Notice a use of JAX that was not ours. Asking for the backend itself would start it."""
    global _had_threads
    _had_threads |= hasattr(get_backend, "cache_info") and get_backend.cache_info().currsize > 0


def _in_child() -> None:
    global _lost_threads
    _lost_threads = _had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)


def require_own_threads() -> None:
    """To be called before JAX is used."""
    global _had_threads
    _had_threads = True
    if _lost_threads:
        raise RuntimeError(
            "This process was forked from one that had already used JAX, and would hang. Start "
            'it with "spawn", as in multiprocessing.get_context("spawn"), or use joblib.'
        )
