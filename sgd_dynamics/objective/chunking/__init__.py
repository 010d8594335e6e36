"""The objective as a weighted sum of chunks, each with an autograd graph."""
