"""From a request to a file: load a pipeline, run it and write its result."""
