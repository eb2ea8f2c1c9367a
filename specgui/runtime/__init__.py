"""Messages in, events out: loading a model, and the thread that runs its engine. Start with generator.py."""
