"""What a host has: devices, memory and network."""
