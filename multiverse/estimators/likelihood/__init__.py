"""Logit, probit, Poisson and negative binomial models."""
