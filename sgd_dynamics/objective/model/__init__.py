"""The user's model and loss, frozen, and what a few passes show about them."""
