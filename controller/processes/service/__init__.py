"""`tidegate service`: a systemd unit of the user's on each machine, which starts that machine's agent at boot.

`installing` runs where the command was typed, and `machine` on each machine for as long as the command lasts. The unit
runs `starting`, which becomes the agent.
"""
