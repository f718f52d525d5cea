"""A rank's memory: the meter, the probe's steps, the governor and its workspace."""
