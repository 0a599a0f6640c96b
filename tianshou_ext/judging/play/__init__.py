"""Players on the same episodes, and what those episodes are worth as evidence."""
