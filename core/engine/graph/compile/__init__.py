"""`--compile`: tracing a model, compiling its pieces, and the cache of the results."""
