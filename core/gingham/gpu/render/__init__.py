"""From the kernel IR to text. `renderer` knows the structure, and `c` the C-like languages."""
