"""One run: compare, plan, schedule, finish."""
