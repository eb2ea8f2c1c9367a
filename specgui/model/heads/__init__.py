"""Draft heads: small networks that are trained to guess for one model, from its hidden states."""
