"""Layers with derivatives of any order, and the rules for their per-example gradients."""
