"""How answers are scored: the formulas of the `metrics`, and the `tallies` that gather a pass for them."""
