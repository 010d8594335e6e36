"""How a shuffled epoch departs from gradient descent (Beneventano)."""
