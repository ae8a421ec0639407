"""analysis._gradient"""

from ._again import lifted
from ._gradient import gradients, loss_for, original
