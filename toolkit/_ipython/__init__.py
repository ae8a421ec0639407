"""_ipython"""

from ._magics import load, unload
