"""Single steps: the rows that were drawn, and nothing around them."""

from expstore.replay.sampling.outputs import Flat
from expstore.replay.sampling.plans.plan import Plan, Request, Workspace
from expstore.schema.nesting import Batch


class SingleSteps(Plan):
    """The plan that has no options."""

    key = None

    def prepare(self, request: Request) -> Workspace:
        return Workspace(request)

    def fill(self, work: Workspace, out: Batch | None) -> Flat:
        return work.outputs.fill(work.anchors, work.anchors, out)


STEPS = SingleSteps()
