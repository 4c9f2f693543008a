"""The command line. Modules that the app imports leave torch unimported, so `--help` is quick."""
