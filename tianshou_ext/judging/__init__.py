"""Is it any good: comparisons, intervals, the verdict, findings, the env check, plots and the report."""
