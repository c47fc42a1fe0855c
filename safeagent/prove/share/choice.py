"""The methods by which `verify` looks for a share of the starts."""

from collections.abc import Callable

from safeagent.model.formulation import Formulation
from safeagent.prove.effort import Effort
from safeagent.prove.share import nested
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.share.search import Question, ShareMethod, require_share, with_share
from safeagent.prove.verdict import Verdict


def verify_share(
    formulation: Formulation, share: float, effort: Effort, prove: Callable[[Formulation], Verdict]
) -> Verdict:
    enough = require_share(share)
    question = Question(Narrowing(formulation), enough, effort, prove, prove)
    return with_share(question, _methods(formulation))


def _methods(formulation: Formulation) -> list[ShareMethod]:
    core = formulation.core
    if core.risk is not None:
        return [nested.by_boxes]
    return [share_by_tubes, nested.by_boxes] if core.within is not None else [nested.by_levels]


def share_by_tubes(question: Question) -> Verdict:
    from safeagent.prove.tube import partial as tubes  # scipy takes a while to import.

    core = question.narrowing.core
    return (tubes.by_tubes if core.within or core.promise.ends_at_goal else tubes.by_a_returning_set)(question)
