"""Pictures for people: the report and learning curves."""
