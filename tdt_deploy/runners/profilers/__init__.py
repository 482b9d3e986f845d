"""One reader for each runtime's profiler. Each gives the ms that a call spends in each node, by its name."""
