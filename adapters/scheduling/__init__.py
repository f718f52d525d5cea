"""Who runs next: one policy for both engines, which keeps a long prompt from holding up everybody else."""
