title: Small classes in kindergarten (Project STAR)
data: ../examples/data/star.csv

outcome: (read + math) / 2
treatment: class_type == "small"

covariates:
  optional:
    - pupil: [sex, lunch == "F", ethnicity == "W"]
    - birth_year
    - teacher: [teacher_exp, teacher_degree]
    - aide: class_type == "reg+A"

fixed_effects: [school, none]
se: [cluster(teacher), cluster(school)]

original:
  with: [pupil]

inference:              # classes were assigned within schools
  method: permutation
  strata: school
  cluster: teacher
  draws: 200

requests:
  R1.1 Control for the teacher: {add: teacher}
  R1.2 Leave out classes with an aide: {restrict: class_type != "reg+A"}
  R1.3 Cluster by school: {se: cluster(school)}
  R2.1 By location: {sample: each(school_type)}
  R2.2 Trim extreme scores: {outcome: "winsorize((read + math) / 2, 0.01)"}
  R2.3 A multilevel model: {estimator: {method: mixed, groups: school}, fixed_effects: none, se: cluster(school)}

labels:
  (read + math) / 2: mean test score
  class_type == "small": a small class
