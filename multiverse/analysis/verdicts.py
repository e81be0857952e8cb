"""The verdict on a request."""

from multiverse.core.summary import RequestSummary, Verdict

_MIN_RELATIVE_CHANGE = 0.1


def decide_verdict(request: RequestSummary, alpha: float) -> Verdict:
    """Judge a request with `expect` by its own test, and any other by its change from the original."""
    if request["p_value"] is None or request["status"] == "failed":
        return "not_comparable"
    if request["expect"]:
        return "passes" if request["is_significant"] == (request["expect"] == "nonzero") else "fails"
    original, difference = request["original"]["estimate"], request["difference"]
    if request["other_units"] or original is None or difference is None:
        return "not_comparable"
    if request["is_significant"] and request["sign_holds"] is False:
        return "reversed"
    p_value = request["difference_p_value"]
    if p_value is None or not p_value < alpha or abs(difference) < _MIN_RELATIVE_CHANGE * abs(original):
        return "similar"
    return "smaller" if difference * original < 0 else "larger"
