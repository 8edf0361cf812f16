"""The learners of "Recasting Continual Learning as Sequence Modeling" (Lee, Son and Kim 2023, arXiv 2310.11952).

Each is built from a `MetaConfig` and maps `Episodes` to an `Outcome`. Parameter names are the authors', so their
checkpoints load; what is marked "as upstream" is an oddity that those checkpoints depend on. ALPaCA is not
among theirs, and is the pattern for a learner of your own.

Axes: b episodes, t tasks, n train examples, m test examples, l a label code's tokens, v their vocabulary, d width.
"""

from models.meta.alpaca import ALPaCA
from models.meta.common import Episodes, MetaConfig, Outcome
from models.meta.inner_loop import ANML, OML
from models.meta.prototypes import ClassIncrementalModel
from models.meta.transformer import ContinualTransformer

LEARNERS = {kind.__name__: kind for kind in (ContinualTransformer, OML, ANML, ClassIncrementalModel, ALPaCA)}

__all__ = ["LEARNERS", "Episodes", "MetaConfig", "Outcome"]
