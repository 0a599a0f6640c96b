"""What every algorithm shares: acting, optimizers, the step runner and the update loop."""
