"""What to do about NaN, infinity and OOM."""
