"""A rank's work: pages move between blocks, host memory and the folder, off the engine's thread."""
