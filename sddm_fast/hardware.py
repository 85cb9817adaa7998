import sys

from sddm_fast.models import hardware

sys.modules[__name__] = hardware
