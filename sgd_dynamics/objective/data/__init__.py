"""The user's data, read once into batches that never change."""
