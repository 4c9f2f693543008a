"""How weights are stored and read. This package is told which layers to work on."""
