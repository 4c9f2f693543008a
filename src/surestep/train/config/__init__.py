"""EasyAnimate's flags and YAML, read into settings. Nothing in them is imported or evaluated."""
