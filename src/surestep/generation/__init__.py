"""From a request to a file: load a pipeline, run it and write its result.

Nothing here prints or knows a flag: see `messages`.
"""
