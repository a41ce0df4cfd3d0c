"""A constraint that needs no grammar library."""

import numpy as np


class NoRepeats:
    """No token follows itself, nor one whose id is the same modulo 32. The mask after `count`
    tokens is late for `delay(count)` polls."""

    def __init__(self, vocabulary=32, delay=None):
        self.mask = np.full(-(-vocabulary // 32), -1, np.int32)
        self._delay, self._tokens = delay, []

    def advance(self, token):
        self._tokens.append(token)
        self._left = self._delay(len(self._tokens)) if self._delay else 0
        return False

    def ready(self):
        self._left -= 1
        if self._left < 0:
            self.mask = np.full_like(self.mask, ~(np.int32(1) << self._tokens[-1] % 32))
        return self._left < 0
