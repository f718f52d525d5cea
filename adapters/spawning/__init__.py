"""Let an engine's processes do their imports at the same time, and not one after the other."""
