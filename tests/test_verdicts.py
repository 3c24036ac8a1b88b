import numpy as np
import pytest

from rayexp.analysis.verdicts import Claim, Estimate, mean_of

CONTROLS = {"weak": Estimate(0.1, 0.0, 0.2), "strong": Estimate(0.5, 0.4, 0.6)}


@pytest.mark.parametrize("below", [False, True])
@pytest.mark.parametrize(
    ("low", "high", "samples", "outcome"),
    [
        (0.61, 0.9, 50, "holds"),
        (0.55, 0.9, 50, "can't tell"),
        (0.25, 0.35, 50, "fails"),
        (0.61, 0.9, 9, "can't tell"),
    ],
)
def test_a_claim_must_clear_its_strongest_control(below, low, high, samples, outcome):
    def turned(estimate):
        return Estimate(-estimate.value, -estimate.high, -estimate.low) if below else estimate

    controls = {name: turned(control) for name, control in CONTROLS.items()}
    verdict = Claim("", "", below).judge(turned(Estimate(low, low, high)), controls, samples)
    assert (verdict.outcome, verdict.control) == (outcome, "strong")


def test_a_tie_fails_and_no_data_cant_tell():
    claim = Claim("", "")
    assert claim.judge_means(np.zeros(20), {"same": np.zeros(20)}).outcome == "fails"
    assert claim.judge_means(np.zeros(0), {"half": 0.5}).outcome == "can't tell"


def test_the_interval_of_a_mean_is_about_two_standard_errors_each_way():
    values = np.random.default_rng(0).standard_normal(10_000)
    found = mean_of(values)
    assert found.value == values.mean()
    assert [found.value - found.low, found.high - found.value] == pytest.approx([0.0196] * 2, 0.15)
