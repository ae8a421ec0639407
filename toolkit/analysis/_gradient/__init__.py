"""The gradient of a loss with respect to any tensor of a recorded run.

`_losses` picks the loss. `_gradient` returns the cotangent that the run computed, if the graph
links one. Otherwise `_again` finds the region of nodes between the tensor and the nearest known
cotangents, and differentiates it again. Before that, `_lost_rules` and `_silent_rules` look for
signs that a custom derivative rule acted in the region, since the answer would then be wrong.
"""

from ._again import lifted
from ._gradient import gradients, original
from ._losses import loss_for
