"""Whoever acts in an env: a rule, a trained agent or random play."""
