"""SGLang, as its launcher and its operators see it."""
