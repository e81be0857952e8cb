title: Fertility and religiosity (Steegen et al. 2016)
outcome: religiosity
treatment: fertility
effect: term(fertility:relationship)
covariates: {always: [relationship, "fertility:relationship"]}
se: classical
variables:
  religiosity: row_mean(Rel1, Rel2, Rel3)
  cycle_length: days(StartDateofLastPeriod - StartDateofPeriodBeforeLast)
  onset:
    NMO1: StartDateofLastPeriod + cycle_length
    NMO2: StartDateofLastPeriod + ReportedCycleLength
    NMO3: StartDateNext
  day: clip(28 - days(onset - DateTesting), 1, 28)
  fertility:
    F1: where(7 <= day <= 14, 1, where(17 <= day <= 25, 0, NA))
    F2: where(6 <= day <= 14, 1, where(17 <= day <= 27, 0, NA))
    F3: where(9 <= day <= 17, 1, where(18 <= day <= 25, 0, NA))
    F4: 8 <= day <= 14
    F5: 9 <= day <= 17
  relationship:
    R1: Relationship <= 2
    R2: Relationship == 1
    R3: where(Relationship == 2, NA, Relationship == 1)
filters:
  cycle: {ECL1: none, ECL2: 25 <= cycle_length <= 35, ECL3: 25 <= ReportedCycleLength <= 35}
  certainty: {EC1: none, EC2: Sure1 >= 6 and Sure2 >= 6}
exclude:
  - {onset: NMO1, cycle: ECL3}
  - {onset: NMO2, cycle: ECL2}
