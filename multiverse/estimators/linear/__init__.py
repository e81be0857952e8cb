"""OLS and 2SLS for many covariate sets at once."""
