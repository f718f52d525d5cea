"""Import an engine that runs now."""
