"""Real architectures with random weights: stock, stock with expandable_segments, and Tidegate, side by side."""
