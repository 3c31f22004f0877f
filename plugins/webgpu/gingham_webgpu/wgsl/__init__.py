"""From the kernel IR to WGSL."""
