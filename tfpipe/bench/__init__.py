"""Benchmarks. Each compares ways of doing one job in a single run, so its ratios carry over."""
