"""The verdicts on requests, in words."""

from collections import Counter
from collections.abc import Sequence

from multiverse.core.record import WEAK_FIRST_STAGE_F
from multiverse.core.summary import RequestSummary
from multiverse.report.intervals import has_weak_first_stage

_SIGNIFICANCE_TEXTS = {
    (True, True): "still significant",
    (True, False): "no longer significant",
    (False, True): "now significant",
    (False, False): "still not significant",
}


def get_verdict_word(request: RequestSummary) -> str:
    """Return the verdict as a table shows it, or "failed" for a request that could not be fitted."""
    return "failed" if request["status"] == "failed" else request["verdict"].replace("_", " ")


def loses_significance(request: RequestSummary) -> bool:
    """Return whether the original is significant and `request` is not."""
    return request["original"]["is_significant"] and not request["is_significant"]


def describe_verdict(request: RequestSummary) -> str:
    """Return the verdict with the size of a change, and what became of significance."""
    text, original = get_verdict_word(request), request["original"]
    significance = _SIGNIFICANCE_TEXTS[original["is_significant"], request["is_significant"]]
    if text in ("smaller", "larger"):
        size = (
            f"{abs(request['difference'] / original['estimate']):,.0%} "
            if request["difference"] and original["estimate"]
            else ""
        )
        text = f"{size}{text}, {significance}"
    elif text == "similar" and original["is_significant"] != request["is_significant"]:
        text += ", less precise" if loses_significance(request) else f", {significance}"
    first_stage_f = request["first_stage_f"]
    if has_weak_first_stage(request) or (first_stage_f is not None and first_stage_f < WEAK_FIRST_STAGE_F):
        text += ", weak IV"
    return text


def count_verdicts(requests: Sequence[RequestSummary]) -> str:
    """Return how many of `requests` have each verdict."""
    counts = Counter(map(get_verdict_word, requests)).most_common()
    return f"all {counts[0][0]}" if len(counts) == 1 else ", ".join(f"{count:,} {word}" for word, count in counts)
