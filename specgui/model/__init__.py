"""What a model is: its config, its weights, and the transformer that uses them."""
