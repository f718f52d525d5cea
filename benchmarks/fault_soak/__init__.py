"""Streams of every kind through one fault after another: SGLang at TP2 on two workers, on the CPU."""
