"""One module for each check. Its `cases(checked)` yields them, and each is run as it comes."""
