"""Encoders, layers, action distributions and recurrent cores."""
