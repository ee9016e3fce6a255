"""The simulator in virtual time: a load point's requests and figures, with no process and no waiting."""
