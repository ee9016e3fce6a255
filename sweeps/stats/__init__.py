"""From requests to a point's figures and their intervals."""
