"""What a server's fronts share: the loaded model, who is calling, and what each caller may have."""
