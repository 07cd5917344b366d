"""A rank's work: pages move between blocks, host memory and the store, off the engine's thread."""
