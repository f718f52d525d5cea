"""Resize the KV cache of dense and sparse models on a GPU, with the engines' graphs and compilation, beside stock."""
