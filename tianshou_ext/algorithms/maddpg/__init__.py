"""Multi-agent DDPG (Lowe et al. 2017), and MATD3 (Ackermann et al. 2019) by its options."""
