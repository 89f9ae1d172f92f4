"""NumPy arrays from a pool."""

from collections.abc import Iterator
from contextlib import contextmanager

from hetmem import _native

__all__ = ["use"]


@contextmanager
def use(pool: _native.Pool) -> Iterator[None]:
    """Takes the data of new arrays from `pool`, whose memory the CPU must be able to address.

    It applies to the current context, as a `contextvars` variable does. The arrays stay valid after
    the block ends, and go back to the pool when they are freed.
    """
    previous = _native.set_numpy_handler(_native.numpy_handler(pool))
    try:
        yield
    finally:
        _native.set_numpy_handler(previous)
