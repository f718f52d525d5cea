"""The endpoint that clients hold on to. It is a process of its own on the first node, and outlasts the engine."""
