# For `multiverse simulate`. No specification has the confounder u, so pooling them cannot remove its bias.
title: A pool that omits a confounder

simulate:
  n: 500
  replications: 500
  effect: 0.5
  correlations:
    u: [1]
    proxy: [0.7, 1]
    x1: [0.2, 0.1, 1]
    x2: [0, 0, 0.3, 1]
  equations:
    d: 0.5*u + 0.3*x1 + noise
    y: 0.5*d + 0.5*u + 0.4*x1 + 0.4*x2 + noise

outcome: y
treatment: d
covariates:
  optional: [proxy, x1, x2]
original:
  with: all
