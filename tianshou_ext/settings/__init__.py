"""Declaring, parsing and writing the values of settings, and references to the user's code."""
