"""The steps that meet a goal: a drift, a size, or a small patch."""
