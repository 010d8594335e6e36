"""One backward pass, split into its examples."""
