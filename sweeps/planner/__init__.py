"""Which deployment to choose: predict every layout, measure the few that could win, and learn from them."""
