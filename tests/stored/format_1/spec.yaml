title: Format 1
data: ../../../examples/data/card.csv
outcome: lwage
treatment: educ
covariates: {optional: [black, IQ]}
estimator: {ols: ols, iv: {method: 2sls, instruments: [nearc2, nearc4]}}
sample: [all, age > 99]
original: {with: black}
requests: {South: {restrict: south == 1}}
inference: {draws: 19}
prior: {mean: 0.1, sd: 0.05}
benchmark: 0.1
shrink: eef
