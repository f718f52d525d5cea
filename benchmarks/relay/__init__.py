"""What it costs the gateway to relay an event, before a mock engine."""
