"""How long SGD takes to leave a saddle, predicted and measured."""
