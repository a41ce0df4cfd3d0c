"""A step as a list of op calls: recording it, fusing it, splitting it, and compiling it."""
