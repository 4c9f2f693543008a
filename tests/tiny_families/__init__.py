"""Each file here has the `CASES` of one family, which `tiny_models` collects."""
