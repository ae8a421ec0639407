"""graph._build"""

from ._recorder import Recorder
