"""A team of coding agents on one endpoint: how long each waits, on the stock engine and under Tidegate."""
