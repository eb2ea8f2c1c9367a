"""From a row of logits to a token, on the host. Back ends may do the common cases themselves."""
