"""Launch commands, scripts, compose files and recipes, read as configs. Nothing in them is run."""
