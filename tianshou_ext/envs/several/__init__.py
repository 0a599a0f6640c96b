"""Envs of several agents: teams, turn-based games, and opponents."""
