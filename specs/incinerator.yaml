# Difference-in-differences on repeated cross-sections. Kiel and McClain (1995).
title: An incinerator and house prices
data: ../examples/data/incinerator.csv

outcome: log(rprice)
treatment: nearinc

covariates:
  optional:
    - age: [age, age^2]
    - size: [log(area), rooms, baths]
    - log(land)
    - log(intst)

estimator:
  regression: {method: did, post: year == 1981}
  kernel matching: {method: kernel, post: year == 1981, support: range}

original:
  with: all

labels: {nearinc: being near the site, log(rprice): log real price}
