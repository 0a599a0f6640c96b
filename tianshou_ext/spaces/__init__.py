"""Observations, actions, masks and teams, in the env's form and in the networks'."""
