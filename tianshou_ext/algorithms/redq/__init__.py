"""Randomized ensembled double Q-learning (Chen et al. 2021), and DroQ (Hiraoka et al. 2022)."""
