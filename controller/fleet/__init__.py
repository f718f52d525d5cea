"""From the wanted config to replicas, and to the gateway's table of them."""
