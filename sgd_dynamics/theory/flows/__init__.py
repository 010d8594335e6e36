"""The mean path of a run that rattles around it, and the force that the rattling exerts."""
