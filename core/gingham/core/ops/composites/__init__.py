"""Ops that a device may run whole, and that are otherwise replaced by their definitions."""
