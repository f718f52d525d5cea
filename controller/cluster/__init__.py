"""All that knows Ray: placement, the worker group and the checks of each node."""
