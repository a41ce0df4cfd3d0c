"""Lists what is public, from the code, and says whether a list keeps an older one's promises."""
