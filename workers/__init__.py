"""The worker actor, which starts and watches one node's share of an engine. Internal."""
