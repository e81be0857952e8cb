# Tait (2022), table 5.5. x2 enters as a covariate, as it does there.
title: Ensemble estimation with a randomised trial
data:
  n: 100
  correlations:
    y: [1]
    x1: [0.7, 1]
    x2: [0.8, 0.2, 1]
    x3: [0.1, 0.1, -0.2, 1]

outcome: y
treatment: x1
covariates:
  optional: [x2, x3]
se: ml
