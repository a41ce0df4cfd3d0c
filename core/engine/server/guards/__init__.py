"""Who may send a request, how much it may send, and what the log may say of it."""
