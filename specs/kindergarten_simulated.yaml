# The 512-model design of Tait (2022, chapter 6), on SIMULATED data: the ECLS-K extract may not be shared.
# Nothing here is evidence on kindergarten retention. The true effect is set to -9.
title: Kindergarten retention and reading

simulate:
  n: 2000
  replications: 200
  effect: -9
  groups: {school: 100}
  equations:
    status: 0.5*noise_school + 0.85*noise
    ability: 0.4*status + 0.9*noise
    reading_fall: ability + 0.6*noise
    reading_spring: ability + 0.5*noise
    math_fall: ability + 0.7*noise
    math_spring: ability + 0.6*noise
    knowledge_fall: 0.7*ability + 0.3*status + 0.7*noise
    knowledge_spring: 0.7*ability + 0.3*status + 0.7*noise
    age: noise
    girl: noise > 0
    retained: 0.5*reading_spring + 0.3*math_spring + 0.3*age + 0.8*noise < -1.6
    reading: 55 - 9*retained + 7*ability + status + 1.5*girl + 3*noise_school + 8*noise

outcome: reading
treatment: retained
covariates:
  optional: [reading_fall, reading_spring, math_fall, math_spring, knowledge_fall, knowledge_spring, status, age, girl]

# For the dissertation's two-level model, which takes minutes: estimator: {method: mixed, groups: school}
fixed_effects: school
se: cluster(school)

original:
  with: all
