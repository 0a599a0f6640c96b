"""Soft actor-critic with memory (Haarnoja et al. 2018; Kapturowski et al. 2019; Ni et al. 2022)."""
