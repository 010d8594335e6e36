"""Shuffled SGD as a differential equation driven by epoched Brownian motion (Perko)."""
