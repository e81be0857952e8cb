"""Each remedy that an error about a spec's decisions, expressions or rules suggests is accepted."""

from tests.remedies.spec_cases import check_remedies, make_data, parametrize_cases

DATA = make_data()
NEAREST = r"Did you mean '(.+?)'\?"
CODE = "`(.+?)`"
IV = "{method: 2sls, instruments: z1}"
ARMS = """treatment: [region == "north", region == "south"]"""
PUBLISHED = "estimate: 1, std_error: 1"
MANY_TERMS = [f"age^{power % 3 + 1}" for power in range(110)]
LONG_TERMS = ["age" + " " * 4000 + "+ wage"] * 3
WIDE_SUM = " + ".join(f"I(age + {number})" for number in range(32))

KEYS = [
    ("covariate: age", NEAREST, "covariate: ~\n$1: age"),
    ("controls: age", NEAREST, "controls: ~\n$1: age"),
    ("qqq: age", r"Choose from: (\w+)", "qqq: ~\n$1: age"),
    ("optional: [age]", r"indented under (\w+)", "optional: ~\n$1: {optional: [age]}"),
    ("ensemble: {alpha: 0.1}", "at the top level", "ensemble: ~\nalpha: 0.1"),
    ("ensemble: {tau: DL}", NEAREST, "ensemble: {$1: DL}"),
    ("method: robust", f"Write {CODE}", "method: ~\n$1"),
    ("cluster: firm", f"Write {CODE}", "cluster: ~\n$1"),
    ("cluster: [firm, year]", f"Write {CODE}", "cluster: ~\n$1"),
    ("groups: firm", f"Write {CODE}", "groups: ~\n$1"),
    ("instruments: [z1, z2]", f"Write {CODE}", "instruments: ~\n$1"),
    ("ensemble: {tau2: RELM}", NEAREST, "ensemble: {tau2: $1}"),
    ("ensemble: DL", "`key: value` pairs", "ensemble: {tau2: DL}"),
    ("alpha: 5", r"less than or equal to ([\d.]+\d)", "alpha: $1"),
    ("prior: {mean: 0}", "sd: this key is required", "prior: {mean: 0, sd: 1}"),
    ("ensemble: {lambda: 2}", r"Write (\w+), (\w+), or (0) to (1)", *(f"ensemble: {{lambda: ${i}}}" for i in "1234")),
    ("shrink: flat", r"Give (\w+), or (\{.*\})", "shrink: $1", "shrink: $2"),
    ("shrink: {shares: [1, 1], sds: [1, 2]}", "add up to 1", "shrink: {shares: [0.5, 0.5], sds: [1, 2]}"),
    ("outcome: ~", "such as `(outcome): column_name`", "$1: y"),
]
DECISIONS = [
    ("filters: {weight: [all, w > 1]}", r"say to (\w+)", "filters: {$1: [all, w > 1]}"),
    ("filters: {a: w > 1}\nvariables: {a: age}", "Rename or remove one", "filters: {b: w > 1}", "variables: ~"),
    ("sample: []", "Give at least one, or remove the key", "sample: [all]", "sample: ~"),
    ("se: [hc1, hc1]", "Remove one", "se: [hc1]"),
    ("choices: {c: [age]}", "such as {outcome: .*add: .*, or (none)", "choices: {c: [{outcome: age, add: [w]}, $1]}"),
    ("choices: {c: {a: {ad: age}}}", NEAREST, "choices: {c: {a: {$1: age}}}"),
    (
        "se: {plain: hc1, by_firm: cluster(firm)}\nrequests: {a: {se: by_frim}}",
        f"name one of its options. {NEAREST}",
        "requests: {a: {se: $1}}",
    ),
    ("covariates: {optional: [age, none]}", "Remove it", "covariates: {optional: [age]}"),
    ("se: [hc1, hc3]\nchoices: {c: [{se: hc0}, none]}", "just one of them", "se: ~", "choices: ~"),
    (
        "covariates: {optional: [age], min_optional: 2}",
        r"covariates \((\d)",
        "covariates: {optional: [age], min_optional: $1}",
    ),
    ("fixed_effects: [[firm, year]]\nse: hc1", r"Join terms with (\+)", "fixed_effects: [firm $1 year]"),
    ("sample: [[w > 1, age > 0]]", f"Join conditions with {CODE}", "sample: [w > 1 $1 age > 0]"),
    ("treatment: [[d, age]]", "an option of its own", "treatment: [d, age]"),
    ("""outcome: '"hourly wage"'""", r"write (.*)\.", "outcome: $1"),
    ("outcome: 2019", r"write (.*)\.", "outcome: $1"),
    ("effect: mean", r"Write (\w+), (\w+), .* or term\(a:b\)", "effect: $1", "effect: $2", "effect: term(d:age)"),
    ("effect: term(d*age)", f"Write {CODE}", "$1"),
    ("effect: term(age - wage)", f"of its own, or write {CODE}", "effect: [term(age), term(wage)]", "$1"),
    ("se: hc5", NEAREST, "se: $1"),
    (
        "se: cluster",
        r"as in cluster\(state\) or cluster\(state \+ year\)",
        "se: cluster(firm)",
        "se: cluster(firm + year)",
    ),
    ("se: cr2(firm + year)", "with one variable", "se: cr2(firm)"),
    ("missing: comon", NEAREST, "missing: $1"),
]
ESTIMATORS = [
    ("estimator: [{instruments: z1, endogenous: d2}]", r"as in (\{.*\})", "variables: {z: z1}\nestimator: $1"),
    ("estimator: 2sl", NEAREST, "estimator: {method: $1, instruments: z1}"),
    ("estimator: {method: 2sls, instrument: z1}", NEAREST, "estimator: {method: 2sls, $1: z1}"),
    ("estimator: 2sls", r"Write (\{.*)\.\.\.\}", "estimator: $1z1}"),
    (
        "requests: {a: {estimator: {method: quantile, q: [0.3, 0.6]}}}",
        "under `estimator` alone",
        "requests: ~\nestimator: {method: quantile, q: [0.3, 0.6]}",
    ),
    (
        "estimator: {method: mixed, groups: firm + post}",
        "one variable, or a crossing such as a:b",
        "estimator: {method: mixed, groups: firm}",
        "estimator: {method: mixed, groups: firm:post}",
    ),
    ("estimator: {method: robust, norm: hubert}", NEAREST, "estimator: {method: robust, norm: $1}"),
    ("estimator: {method: quantile, q: 50}", "above 0 and below 1", "estimator: {method: quantile, q: 0.5}"),
    (
        "outcome: events\nestimator: {method: poisson, offset: log(years), exposure: years}",
        "Remove one",
        "estimator: {method: poisson, offset: log(years)}",
        "estimator: {method: poisson, exposure: years}",
    ),
    (
        "outcome: events\nestimator: {method: poisson, offset: years}",
        f"write {CODE}.*write {CODE}",
        "estimator: {method: poisson, $1}",
        "estimator: {method: poisson, $2}",
    ),
    ("weights: 1 - abs(age)", f"out with {CODE}, or correct", "$1", "weights: clip(1 - abs(age), 0, 1)"),
    (
        "estimator: [ols, logit]",
        "Recode it, or pair each estimator",
        "outcome: y > 0",
        "estimator: ~\nchoices: {c: [{estimator: ols}, {estimator: logit, outcome: coin}]}",
    ),
    (f"se: [hc1, hc3]\nestimator: [ols, {IV}]", r"`exclude`: (\{.*\})", "exclude: [$1]"),
    (
        """weights: [none, "where(region == 'north', 2, 1)"]\nestimator: [ols, quantile]""",
        r"`exclude`: (\{.*\})",
        "exclude: [$1]",
    ),
    (f"se: [hc2, hc3]\nestimator: {IV}", "Change `se` or the estimator", "se: hc1", "estimator: ols"),
    (
        f"se: [hc3, hc1]\nestimator: [{IV}, ols]\noriginal: {{}}",
        "Change `se` or the estimator",
        "se: hc1",
        "estimator: ols",
    ),
    (
        "outcome: coin\nestimator: logit\nstandardize: true",
        f"Use {CODE}. Change",
        "$1",
        "standardize: ~",
        "estimator: ols",
    ),
    ("ensemble: {weights: instrument_strength}", "Add one, or remove this", f"estimator: [ols, {IV}]", "ensemble: ~"),
    (
        "outcome: coin\nestimator: [ols, logit]\nprior: {mean: 0, sd: 1}",
        f"Use {CODE}, or a spec",
        "$1",
        "estimator: logit",
    ),
    (
        "outcome: coin\nestimator: [ols, logit]\nbenchmark: 0",
        f"Use {CODE}, or give each its own with `when`",
        "$1",
        "benchmark: [{when: {estimator: ols}, value: 0}, {when: {estimator: logit}, value: 0}]",
    ),
    (
        "estimator: quantile\nfixed_effects: firm\nse: hc1",
        "Change `fixed_effects` or the estimator",
        "fixed_effects: ~\nse: ~",
        "estimator: ols",
    ),
    ("estimator: quantile\neffect: average", "Change `effect` or the estimator", "effect: ~", "estimator: ols"),
    (
        "treatment: coin\ncovariates: wage\nestimator: [ols, ipw]\neffect: term(age)",
        r"`exclude`: (\{.*\})",
        "exclude: [$1]",
    ),
    ("fixed_effects: firm:post", f"Add {CODE}, or {CODE}", "$1", "$2"),
]
TREATMENTS = [
    (
        "treatment: treated*post",
        f"Write {CODE}, {CODE} and {CODE}; .* with {CODE}; or {CODE}",
        "$1\n$2\n$3",
        "$1\n$4",
        "$5",
    ),
    ("treatment: d*age*wage", f"Write {CODE}, {CODE} and {CODE}; or {CODE}", "$1\n$2\n$3", "$4"),
    ("treatment: d*d", f"Write {CODE}", "$1"),
    ("treatment: d + age + wage", f"write {CODE} and add {CODE}.*write {CODE}", "$1\n$2", "$3"),
    (
        ARMS,
        f"add {CODE} to every model, or replace `treatment` with {CODE}.*a spec file for each",
        "$1",
        "treatment: ~\n$2",
    ),
    (f"{ARMS}\nestimator: ipw\ncovariates: age", f"no arm, replace `treatment` with {CODE}", "treatment: ~\n$1"),
    (
        'treatment: ["year in [0, 1]", "year in [2, 3]", year > 3]',
        f"If that is year > 3, remove it and add {CODE} to every model, or replace `treatment` with {CODE}",
        'treatment: ["year in [0, 1]", "year in [2, 3]"]\n$1',
        "treatment: ~\n$2",
    ),
    (
        "treatment: year == 1\nrequests: {a: {treatment: year == 2}}",
        f"Add {CODE}",
        "requests: {a: {treatment: year == 2, $1}}",
    ),
    ("covariates: d*age", f"mean: {CODE} or {CODE}; .* {CODE}", "$1", "$2", "$3"),
    ("covariates: d*C(year)", rf"mean: {CODE} or {CODE}\.", "$1", "$2"),
    ("covariates: d > 1", "mean: `([^`]+)`; .* " + CODE, "$1", "$2"),
    ("covariates: d*age\nestimator: quantile", "mean: `([^`]+)`; .* " + CODE, "$1", "$2"),
    ("covariates: d > 1\neffect: average", f"Use {CODE} or `term", "$1", "effect: term(d > 1)"),
    (
        "treatment: coin\ncovariates: [age, coin:age]\nestimator: [ols, ipw]\neffect: average",
        "Remove it, or `add` it under `choices`",
        "covariates: age",
        "covariates: age\nestimator: ~\nchoices: {c: [{add: coin:age}, {estimator: ipw}]}",
    ),
    ("treatment: coin\ncovariates: C(coin):age\neffect: average", "Remove C", "covariates: coin:age"),
    (
        f"covariates: d*age\neffect: average\nestimator: {IV}",
        "List it under that estimator's `endogenous`, with an instrument",
        "estimator: {method: 2sls, instruments: [z1, z1:age], endogenous: d:age}",
    ),
    (
        "treatment: log(w)\ncovariates: w:age",
        f"under `variables`.* say {CODE}; or say {CODE}",
        "variables: {t: log(w)}\ntreatment: t\ncovariates: t:age\n$1",
        "$2",
    ),
]
GROUPS = [
    ("se: cluster(firm/post)", f"Write {CODE}.* or {CODE}", "se: cluster($1)", "se: cluster($2)"),
    ("fixed_effects: year/w\nse: hc1", f"write {CODE}", "variables: {w: post + 1}\nfixed_effects: $1"),
    (
        "estimator: {method: mixed, groups: firm/post}",
        f"Write {CODE}.* or {CODE}",
        "estimator: {method: mixed, groups: $1}",
        "estimator: {method: mixed, groups: $2}",
    ),
    ("estimator: {method: mixed, groups: (1 | firm)}", f"as {CODE}", "estimator: {method: mixed, groups: $1}"),
    ("fixed_effects: firm^post\nse: hc1", f"as {CODE}", "fixed_effects: $1"),
    (
        "fixed_effects: firm - year\nse: hc1",
        f"Name each variable, or write {CODE}",
        "fixed_effects: firm + year",
        "fixed_effects: $1",
    ),
    ("fixed_effects: coin & post\nse: hc1", f"Write {CODE}.* or {CODE}", "fixed_effects: $1", "fixed_effects: $2"),
    ("fixed_effects: coin | post\nse: hc1", f"as {CODE}.* write {CODE}", "fixed_effects: $1", "fixed_effects: $2"),
    ("se: cluster(~firm)", f"Write {CODE}", "se: cluster($1)"),
    ("se: cluster(firm, year)", r"one model with (\+)", "se: cluster(firm $1 year)"),
    ("se: cluster(firm#post)", "a#b as a:b", "se: cluster(firm:post)"),
    ("sample: each(coin:post)", f"write {CODE} in its place", "sample: ~\n$1"),
    ("sample: each(coin + post)", f"write {CODE} in its place.*write {CODE}", "sample: ~\n$1", "sample: $2"),
    ("variables: {g: [coin, year]}\nsample: each(g)", "Write out one of them", "sample: each(coin)"),
    ("sample: each(log(-w))", "Group them first", "sample: each(incomplete > 0)"),
    ("treatment: arms(region)", r"as in (arms\(.*?\))", "treatment: '$1'"),
    ("treatment: arms(region, reference='suoth')", NEAREST, "treatment: arms(region, reference='$1')"),
    ("treatment: arms(age, reference=1)", r"ntile\(\)", "treatment: arms(ntile(age, 3), reference=1)"),
    ("effect: pairwise", "arms of `treatment: arms", "treatment: arms(region)"),
    ("outcome: item_subsets(y, y)", "List each once", "outcome: item_subsets(y, wage)"),
    ("covariates: cut(age, 3)", r"as in (cut\(.*\))", "covariates: cut(age, [-1, 0, 1])"),
    ("requests: {R: {expect: nothing}}", r"Write (\w+) or (\w+)", "requests: {R: {expect: $1}}"),
    ("requests: {R: {expcet: zero}}", NEAREST, "requests: {R: {$1: zero}}"),
    (
        "requests: {R: {show: first_stage}}",
        "Name an estimator with instruments",
        "requests: {R: {show: first_stage, estimator: {method: 2sls, instruments: z1}}}",
    ),
    ("inference: {family: outcomes}", NEAREST, "inference: {family: $1, draws: 9}"),
    ("covariates: id", "identifier. Remove it", "covariates: ~"),
]
EXPRESSIONS = [
    ("covariates: wgae", NEAREST, "covariates: $1"),
    ("covariates: hourlywage", NEAREST, 'covariates: "$1"'),
    ("covariates: hourly", r'backticks: (".+")', "covariates: $1"),
    ("covariates: hourly wage", 'as in (".+"); separate terms with', "covariates: $1"),
    (
        "covariates: age wage",
        r"separate terms with \+ or write them as a list",
        "covariates: age + wage",
        "covariates: [age, wage]",
    ),
    ("covariates: i.year", f"as {CODE}", "covariates: $1"),
    ("covariates: year##age", r"a##b as a\*b, with C", "covariates: C(year)*age"),
    ("sample: region == north", 'quotes: (".+")', "sample: region == $1"),
    ("covariates: log(w", "close every bracket", "covariates: log(w)"),
    ("sample: w > 1,5", "decimals with a point", "sample: w > 1.5"),
    ("outcome: y, age", "list alternatives as", "outcome: [y, age]"),
    ('sample: region == "north', "never closed", 'sample: region == "north"'),
    ("covariates: sqr(w)", NEAREST, "covariates: $1(w)"),
    ("covariates: log(w, 2)", "takes 1 argument", "covariates: log(w)"),
    ("covariates: winsorize(w, p=0.05)", "without names", "covariates: winsorize(w, 0.05)"),
    ("sample: region in north", r"as in (.*)\.", "sample: $1"),
    (f"covariates: {' + '.join(MANY_TERMS)}", "Write terms as a list", f"covariates: [{', '.join(MANY_TERMS)}]"),
    (f"covariates: {' + '.join(LONG_TERMS)}", "Write terms as a list", f"covariates: [{', '.join(LONG_TERMS)}]"),
    (f"covariates: {'(' * 101}age{')' * 101}", "Compute the column in the data", "covariates: age"),
    ("covariates: age:wage:x3:x4:z1:z2:z3:w:d2", r"write I\(a\*b\*c\)", "covariates: I(age*wage*x3*x4*z1*z2*z3*w*d2)"),
    (f"covariates: ({WIDE_SUM}):({WIDE_SUM})", "Cross fewer", "covariates: (age + wage):(x3 + x4)"),
    ("outcome: y:w", r"Use (\*) to multiply", "outcome: y $1 w"),
    ("covariates: C(year:post)", r"as in C\(a\):C\(b\)", "covariates: C(year):C(post)"),
    (
        "sample: each(post) and w > 1",
        "whole option of `sample` or of a filter",
        "sample: w > 1\nfilters: {f: each(post)}",
    ),
    ("covariates: age*age", r"write (.*)\.", "covariates: $1"),
    (
        "covariates: age + wage - x3",
        r"List only the terms .* I\(a - b\)",
        "covariates: [age, wage]",
        "covariates: age + I(wage - x3)",
    ),
    ("covariates: x3-x4", f"List each term, or write {CODE}", "covariates: [x3, x4]", "covariates: $1"),
    ("covariates: year/w", f"Write {CODE}.* or {CODE}", "covariates: $1", "covariates: $2"),
    ("covariates: (age + wage)^2", f"Write {CODE}.* or {CODE}", "covariates: $1", "covariates: $2"),
    ("covariates: 0 + age", "Remove it", "covariates: age"),
    ("covariates: [age, 2019]", r"write (.*)\.", "covariates: [age, $1]"),
    ("""covariates: ['"hourly wage"']""", r"write (.*)\.", "covariates: [$1]"),
    ("covariates: [age: wage]", "as a:b, with no space", "covariates: [age:wage]"),
    ("variables: {a: b + 1, b: a + 1}\ncovariates: a", "Define one from the data", "variables: {a: b + 1, b: age}"),
    ("covariates: day", r"as in (.*), or as a covariate write (.*)\.", "covariates: $1", "covariates: $2"),
    ("treatment: answer", r"as in (.*)\.", "treatment: $1"),
    ("sample: age", r"such as (.*)\.", "sample: $1"),
    ("covariates: where(coin, region, 0)", "Make both the same kind", 'covariates: where(coin, region, "other")'),
    ("sample: w < quantile(w, 99)", r"such as (.*);", "sample: w < quantile(w, $1)"),
    (
        "outcome: winsorize(y, 0.99)",
        r"as in winsorize\(x, (.*)\), or .* winsorize\(x, (.*)\)\.",
        "outcome: winsorize(y, $1)",
        "outcome: winsorize(y, $2)",
    ),
]
RULES = [
    (
        "exclude: [age]\nsample: {urban: w > 1, all: all}",
        r"such as (\{.*\})",
        "covariates: {optional: [black]}\nvariables: {black: age}\nexclude: [$1]",
    ),
    ("exclude: {se: hc3}", "Add it at the top level, with this among its options", "se: [hc1, hc3]"),
    (
        "covariates: {optional: [age]}\noriginal: {age: true}",
        f"as {CODE} or {CODE}",
        "original: {$1}",
        "original: {$2}",
    ),
    ("se: [hc1, hc3]\nsample: [all, w > 1]\nexclude: {smaple: all}", NEAREST, "exclude: {$1: all}"),
    ("se: [hc1, hc3]\nexclude: {se: []}", "Name at least one", "exclude: {se: [hc3]}"),
    ("se: [hc1, hc3]\nexclude: {se: hc33}", NEAREST, "exclude: {se: $1}"),
    ("covariates: {optional: [age]}\nexclude: {with: agee}", NEAREST, "exclude: {with: $1}"),
    ("se: [hc1, hc3]\noriginal: {se: [hc1, hc3]}", r"name one option, not (\w+)", "original: {se: $1}"),
    ("se: [hc1, hc3]\nexclude: {se: [hc1, hc3]}", "Narrow it or remove it", "exclude: {se: hc1}", "exclude: ~"),
    ("se: [hc1, hc3]\nexclude: [{se: hc1}, {se: hc3}]", "remove one", "exclude: [{se: hc1}]"),
    (
        "se: [hc1, hc3]\nsample: [all, w > 1]\nexclude: {se: hc1}\noriginal: {}",
        "Narrow the rule, or change `original`",
        "exclude: {se: hc1, sample: w > 1}",
        "original: {se: hc3}",
    ),
    ("covariates: {optional: [age], min_optional: 1}\noriginal: {}", "Change `with`", "original: {with: age}"),
    ("sample: [all, w > 1]\nensemble: {by: smaple}", NEAREST, "ensemble: {by: $1}"),
    (
        "outcome: [y, age]\nensemble: {by: []}\noriginal: {}",
        "Name the original's outcome",
        "original: {outcome: y, treatment: d}",
    ),
    (
        "outcome: [y, age]\noriginal: [{outcome: y}, {outcome: age}]",
        "each with estimate, std_error and when",
        f"original: [{{{PUBLISHED}, when: {{outcome: y}}}}, {{{PUBLISHED}, when: {{outcome: age}}}}]",
    ),
    (
        f"outcome: [y, age]\noriginal: [{{{PUBLISHED}, when: {{outcome: y}}}}, "
        f"{{{PUBLISHED}, when: {{treatment: d}}}}]",
        "Narrow their `when` rules",
        f"original: [{{{PUBLISHED}, when: {{outcome: y}}}}, {{{PUBLISHED}, when: {{outcome: age}}}}]",
    ),
    (f"sample: each(region)\noriginal: {{{PUBLISHED}}}", f"as in {CODE}", f"original: {{{PUBLISHED}, $1}}"),
]
REQUESTS = [
    ("requests: {a: age}", "such as {add: .* or {sample: ", "requests: {a: {add: [age]}, b: {sample: post == 0}}"),
    (
        "covariates: age\nrequests: {a: {covariates: wage}}",
        "Use `add` and `drop`",
        "requests: {a: {add: wage, drop: age}}",
    ),
    (
        "requests: {a: {se: [], add: age}}",
        "one value, or remove the key",
        "requests: {a: {se: [hc3]}}",
        "requests: {a: {add: age}}",
    ),
    ("covariates: age\nrequests: {a: {drop: wage}}", r"It has: (\w+)", "requests: {a: {drop: $1}}"),
    ("choices: {c: {plain: none, full: {add: age}}}\nrequests: {a: {c: ful}}", NEAREST, "requests: {a: {c: $1}}"),
    (
        f"requests: {{a: {{add: age}}}}\noriginal: {{{PUBLISHED}}}",
        "Give `original` as choices",
        "original: {se: robust}",
    ),
]


def write_inference(settings=""):
    return f"inference: {{draws: 3, {settings}}}"


BOOTSTRAP, WILD, PERMUTATION = (write_inference(f"method: {name}") for name in ("bootstrap", "wild", "permutation"))
INFERENCE = [
    (
        write_inference("cluster: firm + year"),
        f"Write {CODE}.*remove it and write {CODE}",
        write_inference("$1"),
        f"{BOOTSTRAP}\n$2",
    ),
    (
        write_inference("cluster: firm/post"),
        f"Write {CODE}.* or {CODE}",
        write_inference("cluster: $1"),
        write_inference("cluster: $2"),
    ),
    (
        f"variables: {{g: post}}\n{write_inference('strata: g')}",
        "in terms of the data's columns",
        write_inference("strata: post"),
    ),
    (write_inference("method: wild, strata: post"), "Remove them", WILD),
    (
        f"estimator: [ols, {IV}]\n{WILD}",
        f"Use {CODE}, or leave that estimator out",
        write_inference("$1"),
        "estimator: ols",
    ),
    (
        f"treatment: treated\ncovariates: age\nestimator: [nearest_neighbor, {IV}]\n{BOOTSTRAP}",
        "Remove `inference`, or leave that estimator out",
        "inference: ~",
        f"estimator: {IV}",
    ),
    (f"outcome: y - d\n{PERMUTATION}", f"Use {CODE}", write_inference("$1")),
    (
        write_inference("strata: incomplete > 0"),
        "Fill it in, or leave those rows out",
        write_inference("strata: 'fill_missing(incomplete, 0) > 0'"),
        "sample: not missing(incomplete)",
    ),
    (f"treatment: [treated, coin_with_gaps]\nensemble: {{by: []}}\n{PERMUTATION}", f"Use {CODE}", "$1"),
    (f"se: cluster(firm + year)\n{WILD}", f"Use {CODE}", write_inference("$1")),
    (
        f"se: cluster(firm)\n{write_inference('method: permutation, cluster: firm')}",
        f"replace `cluster` with {CODE}.* with `inference: (\\w+)`",
        write_inference("method: permutation, $1"),
        write_inference("method: $2"),
    ),
    (
        f"treatment: class_treated\nse: cluster(firm)\n{PERMUTATION}",
        f"add {CODE} under .* name as `cluster` the smaller units.* use {CODE}",
        write_inference("method: permutation, $1"),
        write_inference("method: permutation, cluster: firm:post"),
        write_inference("$2"),
    ),
    (f"se: cluster(firm)\n{write_inference('cluster: firm:year')}", "Remove `cluster`", BOOTSTRAP),
    (
        f"se: cluster(firm)\n{write_inference('strata: region')}",
        "Remove `strata`, or name strata that hold each cluster whole",
        BOOTSTRAP,
        write_inference("strata: firm_treated"),
    ),
    (
        f"treatment: firm_treated\nse: cluster(firm)\n{write_inference('method: permutation, strata: firm')}",
        "Remove `strata`, or name larger ones",
        PERMUTATION,
        write_inference("method: permutation, strata: firm > 14"),
    ),
    (
        write_inference("strata: firm:post"),
        f"as `cluster` in place of `strata`; or use {CODE}",
        write_inference("cluster: firm:post"),
        write_inference("strata: firm:post, $1"),
    ),
    (
        f"estimator: {IV}\n{write_inference('strata: firm:post')}",
        r"in place of `strata`\.",
        write_inference("cluster: firm:post"),
    ),
]


@parametrize_cases([*KEYS, *DECISIONS, *ESTIMATORS, *TREATMENTS, *GROUPS, *EXPRESSIONS, *RULES, *REQUESTS, *INFERENCE])
def test_remedies_are_accepted(case):
    check_remedies(case, DATA)
