"""The race between candidates, by which the algorithm "auto" chooses."""
