"""What both engines' schedulers report of their queues, prefills and tokens."""
