"""The one keeper of a deployment's processes on a node. What it starts outlives Ray, and ends with the agent."""
