"""The caller's data: checked, cut into batches, and its predictions gathered."""
