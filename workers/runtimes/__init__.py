"""How an engine runs and ends, and the link to its ranks while it does."""
