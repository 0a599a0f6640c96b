"""The collector, and stepping every kind of vector env."""
