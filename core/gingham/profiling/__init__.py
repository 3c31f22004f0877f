"""Where the time goes, by layer and kernel: in a live program, and for `gingham explain`."""

from gingham.profiling.live import Report, profile

__all__ = ["Report", "profile"]
