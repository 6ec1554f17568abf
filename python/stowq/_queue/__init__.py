"""The local queue: what is easier to say in Python than in the extension."""
