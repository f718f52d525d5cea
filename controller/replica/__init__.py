"""The supervisor, and what carries out its decisions: adoption, launches and the watch for stalls."""
