"""Mixed precision, loss scaling and 8-bit optimizer state."""

from jaxckpt.numerics.compression import compress_state

__all__ = ["compress_state"]
