"""From tokens to what a client gets: text, reasoning and tool calls."""
