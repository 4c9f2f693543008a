"""Find the fastest lossy settings that keep a user's own images within a bound."""
