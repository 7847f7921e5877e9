"""The grammars of which a text must follow one."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qnn_llama.errors import UsageError
from qnn_llama.runner.sampling.grammar import Grammar


@dataclass
class Hold:
    grammars: list[Grammar]  # those that the text has followed so far
    # They allow more, but only the model's own first choice leads there.
    spares: list[Grammar] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return all(grammar.finished for grammar in self.grammars + self.spares)

    def allowed(self, count: int) -> NDArray[np.bool_]:
        bits = np.bitwise_or.reduce([np.frombuffer(each.allowed(), np.uint8) for each in self.grammars])
        return np.unpackbits(bits, count=count, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if len(self.grammars + self.spares) == 1:
            self.grammars[0].advance(token)
            return
        self.grammars = [grammar for grammar in self.grammars if grammar.takes(token)]
        self.spares = [grammar for grammar in self.spares if grammar.takes(token)]
        if not self.grammars:
            self.grammars, self.spares = self.spares, []
        if not self.grammars:
            raise UsageError("The tools' schemas can't be enforced. Simplify them.")
