"""From the kernel IR to SPIR-V: `renderer` writes a kernel as text, and `assembler` encodes it."""
