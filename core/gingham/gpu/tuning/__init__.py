"""Measure a GPU instead of guessing: its costs, and the best tiles for one model's products."""
