# The defaults: the model's own, where it has any.
version: 1
