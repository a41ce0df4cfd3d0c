"""From a conversation to a prompt: templates, tokens and images, and what a request may ask for."""
