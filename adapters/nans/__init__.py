"""What both engines do so that no token from NaN logits reaches a client."""
