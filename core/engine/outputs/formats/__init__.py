"""The formats of replies. One `ReplyFormat` gives both a reply's grammar and its parser."""
