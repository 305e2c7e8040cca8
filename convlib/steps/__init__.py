"""Work whose result other work reads, such as a download, a digest or a norm."""

from convlib.steps.awaiting import Awaiting, after, settled
from convlib.steps.base import Step
from convlib.steps.computation import Computation, Output

__all__ = ["Awaiting", "Computation", "Output", "Step", "after", "settled"]
