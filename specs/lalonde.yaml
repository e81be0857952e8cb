# Can non-experimental methods recover an experiment's answer? LaLonde (1986); Smith and Todd (2000).
title: National Supported Work against survey comparison groups
data: ../examples/data/lalonde.csv

outcome: re78
treatment: treat

filters:
  experiment:           # whose treated men
    lalonde: source != "dehejia_wahba" and (treat == 1 or source != "lalonde")
    dehejia_wahba: source != "lalonde" and (treat == 1 or source != "dehejia_wahba")
  comparison:
    cps: source != "psid"
    psid: source != "cps"

covariates:
  always: [age, education, black, hispanic, married, nodegree]
  one_of:
    earnings:
      none: none
      "1975": [re75, re75 == 0]
      1974 and 1975: [re74, re74 == 0, re75, re75 == 0]
  optional:
    - squares: [age^2, education^2]

estimator:
  regression: ols
  nearest: {method: nearest_neighbor, neighbors: [1, 10], support: range}
  local linear: {method: local_linear, bandwidth: 1, support: range}
  weighting: ipw
  regression DiD: {method: did, before: re75}
  nearest DiD: {method: nearest_neighbor, neighbors: [1, 10], support: range, before: re75}
  local linear DiD: {method: local_linear, bandwidth: 1, support: range, before: re75}
  weighting DiD: {method: ipw, before: re75}

exclude:
  - {experiment: lalonde, earnings: 1974 and 1975}    # his sample lacks 1974

original:
  experiment: dehejia_wahba
  earnings: 1974 and 1975
  with: squares
  estimator: nearest (neighbors=1)

ensemble:
  by: experiment        # the two samples have different true effects

benchmark:              # the experiment's differences of means
  - {when: {experiment: lalonde}, value: 886}
  - {when: {experiment: dehejia_wahba}, value: 1794}
