"""Proximal policy optimization (Schulman et al. 2017), without and with memory."""
