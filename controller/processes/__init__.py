"""The processes behind `tidegate serve`. `parent`, `controller`, `private_ray` and `sweeper` run as programs."""
