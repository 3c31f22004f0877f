"""Find attention and quantized products where a front end spells them out in primitives."""
