"""A model's steps and direct calls, traced and compiled."""
