"""Values for the whole training set, with their errors, from some of its examples."""
