"""The cost model: what a step takes, from the probe and from real steps. Pure."""
