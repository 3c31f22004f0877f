"""What the commands know of the Python that they are installed in, and of old scripts."""
