"""Arrays to estimates, standard errors and influence values."""
