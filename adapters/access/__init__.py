"""Who may reach an engine: the key on its HTTP port, and the address of its rendezvous."""
