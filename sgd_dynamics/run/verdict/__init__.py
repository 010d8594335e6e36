"""From a run's history to its events, and from those to words."""
