"""What every algorithm shares: settings, acting and the update loop."""
