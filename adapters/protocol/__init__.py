"""What a worker and its engine's processes say to each other."""
