"""Code that runs in the engine's interpreter, to see a node as the engine will. It needs only what the engine has."""
