"""Memory, building kernels, and replaying a plan's launches."""
