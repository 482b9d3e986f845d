"""Whether NEW's answers are worse than BASE's, where the user has given no labels.

Simulated eyes have labels, but two good networks that were trained apart can differ widely on them. So they
show only a gross fault, or an engine that has left its own checkpoint's answers.
"""

from dataclasses import dataclass, replace

import numpy as np

from tdt_deploy import defaults
from tdt_deploy.measure.verdict import AnswerVerdict, Verdict
from tdt_deploy.metrics import distances_px, drift_px
from tdt_deploy.spec import SIMULATED

_LOST_FACTOR, _GROSS_FACTOR = 1.5, 3  # times BASE's error
_UNLIKE_PX = 3.0  # networks that suit the simulator are off by 1 to 1.5
_SAME_ANSWERS_PX = 2 * defaults.MAX_DRIFT_PX  # export lets each side drift that far from its checkpoint
_OTHER_ANSWERS_PX = 2.0  # two networks that both follow an eye lie closer than this
# How much the error on simulated eyes may grow: so many px, and this share of BASE's.
_ONE_CHECKPOINT, _TWO_CHECKPOINTS = (defaults.MAX_DRIFT_PX, 0.1), (1.0, 0.5)
_GIVE_DATA = "Give labelled recordings with --data."


@dataclass(frozen=True)
class Pair:
    """Each side's positions (N, 2) for the same frames."""

    base: np.ndarray
    new: np.ndarray
    one_checkpoint: bool  # whether both were exported from it, to compute the same thing


def on_simulated(pair: Pair, truth_xy: np.ndarray) -> AnswerVerdict:
    base_px, new_px = drift_px(pair.base, truth_xy), drift_px(pair.new, truth_xy)
    # By axis. A side follows the eye if it is closer than any fixed point would be, which NaN is not.
    base, new, fixed = (abs(xy - truth_xy).mean(0) for xy in (pair.base, pair.new, np.median(truth_xy, 0)))
    lost = np.array(["x", "y"])[(base < fixed) & ~(new < np.maximum(fixed, _LOST_FACTOR * base))]
    px, share = _ONE_CHECKPOINT if pair.one_checkpoint else _TWO_CHECKPOINTS
    limit_px, apart_px = base_px + px + share * base_px, drift_px(pair.base, pair.new)
    limit = f"the limit of {limit_px:.2f} px"
    verdict: Verdict
    if apart_px <= defaults.MAX_DRIFT_PX:
        verdict, why = "pass", f"and the answers are {apart_px:.2f} px apart."
    elif len(lost):
        verdict, why = "regression", f"and NEW does not follow the eye in {' or '.join(lost)}."
    elif pair.one_checkpoint and np.median(distances_px(pair.base, pair.new)) > _OTHER_ANSWERS_PX:
        # The median, since on an eye that a network has lost, any rounding jumps far now and then.
        verdict, why = "regression", f"and two engines of one checkpoint are {apart_px:.2f} px apart."
    elif not (new < fixed).all():
        verdict = "inconclusive"
        why = f"and neither side follows the eye: these data are too unlike their own to tell. {_GIVE_DATA}"
    elif new_px <= limit_px:
        verdict, why = "pass", f"within {limit}."
        if min(base_px, new_px) > _UNLIKE_PX:
            why += " Such errors mean that these data are too unlike the models' own to show a small loss."
            if apart_px > _OTHER_ANSWERS_PX:
                verdict, why = "inconclusive", f"{why} The answers are {apart_px:.2f} px apart. {_GIVE_DATA}"
    elif pair.one_checkpoint:
        verdict, why = "regression", f"past {limit} for two engines of one checkpoint."
    elif new_px > _GROSS_FACTOR * base_px:
        verdict = "regression"
        why = f"over {_GROSS_FACTOR} times as much. Was NEW trained only on eyes unlike these? {_GIVE_DATA}"
    else:
        verdict = "inconclusive"
        why = f"past {limit}. NEW is worse, or these data are too unlike its own to tell. {_GIVE_DATA}"
    reason = f"On {SIMULATED}, mean error went from {base_px:.2f} to {new_px:.2f} px, {why}"
    return AnswerVerdict(verdict, reason, SIMULATED, base_px, new_px, lost_eye=bool(len(lost)))


def on_unlabelled(pair: Pair, name: str, simulated: AnswerVerdict) -> AnswerVerdict:
    """Drift shows that the answers have changed. Simulated eyes may tell which side is at fault."""
    apart_px = drift_px(pair.base, pair.new)
    limit_px = _SAME_ANSWERS_PX if pair.one_checkpoint else _OTHER_ANSWERS_PX
    within = apart_px <= limit_px
    reason = (
        f"On {name}, which has no labels, NEW drifts {apart_px:.2f} px from BASE, "
        f"{'within' if within else 'past'} the limit of {limit_px:g} px."
    )
    verdict: Verdict = "pass" if within else "regression"
    if simulated.verdict == "regression":  # a mirrored track drifts little while the eye is near the middle
        certain = simulated.lost_eye or pair.one_checkpoint or not within
        verdict, reason = "regression" if certain else "inconclusive", f"{reason} {simulated.reason}"
    elif not within and simulated.verdict == "pass" and not pair.one_checkpoint:
        verdict = "inconclusive"
        reason += f" {simulated.reason} So either side may be the wrong one. {_GIVE_DATA}"
    return replace(simulated, verdict=verdict, reason=reason, drift_px=apart_px)
