# Writes contrasts.csv. Run from the project's root.
library(marginaleffects)
star <- read.csv("examples/data/star.csv", na.strings = "")
star <- star[complete.cases(star[c("math", "sex", "teacher_exp", "school_type")]), ]
star$small <- as.numeric(star$class_type == "small")
star$class_type <- factor(star$class_type, c("reg", "reg+A", "small"))
tabulate <- function(case, table) data.frame(case, estimate = table$estimate, std_error = table$std.error, p_value = NA)
test <- function(case, fit, restrictions) {
  result <- car::linearHypothesis(fit, restrictions, vcov. = sandwich::vcovHC(fit, "HC1"))
  data.frame(case, estimate = result$F[2], std_error = NA, p_value = result$`Pr(>F)`[2])
}
arms <- lm(math ~ class_type + sex, star)
levels <- lm(math ~ small * school_type + sex, star)
slope <- lm(math ~ small * teacher_exp + sex, star)
points <- mean(star$teacher_exp) + c(-1, 0, 1) * sd(star$teacher_exp)
logit <- glm(I(math > 500) ~ class_type + sex, binomial, star)
p_values <- c(0.04, 0.001, 0.7, 0.04, 0.011, 0.3, 0.02)
rows <- list(
  tabulate("arms", avg_comparisons(arms, variables = list(class_type = "pairwise"), vcov = "HC1")),
  tabulate("logit arms", avg_comparisons(logit, variables = list(class_type = "pairwise"), type = "link")),
  tabulate("levels", avg_comparisons(levels, variables = "small", by = "school_type", vcov = "HC1")),
  tabulate("slope", comparisons(slope, variables = "small", newdata = datagrid(teacher_exp = points), vcov = "HC1")),
  tabulate("combination", hypotheses(slope, hypothesis = "b2 + 10 * b5 = 0", vcov = "HC1")),
  tabulate("spline", avg_comparisons(lm(math ~ small + splines::ns(teacher_exp, 4), star), variables = "small", vcov = "HC1")),
  tabulate("poly", avg_comparisons(lm(math ~ small + poly(teacher_exp, 4), star), variables = "small", vcov = "HC1")),
  test("arms test", arms, diag(4)[2:3, ]),
  test("levels test", levels, grep(":", names(coef(levels)), value = TRUE)),
  test("slope test", slope, "small:teacher_exp"),
  data.frame(case = "holm", estimate = p_values, std_error = NA, p_value = p.adjust(p_values, "holm")),
  data.frame(case = "BH", estimate = p_values, std_error = NA, p_value = p.adjust(p_values, "BH"))
)
write.csv(do.call(rbind, rows), "tests/reference/contrasts.csv", row.names = FALSE, na = "")
