"""Works out which phase and which module an op belongs to.

A module that is being called is a scope. Within it, an op belongs to the module whose weights it reads. One that
reads none, such as attention, belongs to the parent of the last that did. In a backward pass, the scope is that in
which the running autograd node was made.
"""

import bisect
import threading

from zoo.compat import profiling as internals
from zoo.profiling.ledger import ROOT, Place
from zoo.profiling.owners import Owners, Shares, is_within
from zoo.profiling.work import Work


class Whereabouts:
    def __init__(self, owners: Owners) -> None:
        self._owners, self._thread = owners, threading.get_ident()
        self.phases: list[str] = []  # that were marked. The outermost counts
        self._scopes: list[str] = []
        self._reader: str | None = None  # the last module whose weights were read in this scope
        self._reads_matrix = False  # so a product with an unknown operand has a copy, or makes a gradient
        self._node: int | None = None
        # Nodes with numbers below each bound were made in that scope and place.
        self._bounds, self._origins = [internals.next_node_number()], [("", ROOT)]

    def enter(self, path: str) -> None:
        self._scopes.append(path)
        self._reader = None

    def leave(self) -> None:
        self._scopes.pop()
        self._reader = None

    def now(self) -> Place:
        """Between ops."""
        return self.of(Work(), are_weights=False, is_model=False, has_matrix=False)

    def of(self, work: Work, are_weights: bool, is_model: bool, has_matrix: bool) -> Place:
        """An op that `is_model`'s is a part of a forward pass even if no module is being called, as in a replay."""
        if (node := internals.running_node_number()) != self._node:
            self._node, self._reader = node, None
        is_inside = bool(self._scopes) or node is not None or is_model
        phase = "backward" if node is not None else "forward" if is_inside else "other"
        phase = self.phases[0] if self.phases else phase
        if not is_inside or phase == "optimizer":
            return Place(phase)
        scope, shares = self._scope(node)
        if readers := self._owners.shares(work, scope, are_weights):
            had_matrix = self._reads_matrix and self._reader == readers[-1][0]  # and now its bias
            self._reads_matrix = (has_matrix or had_matrix) and not work.is_lookup
            shares, self._reader = readers, readers[-1][0]
        elif self._reader is not None:
            path = self._reader if work.is_projection and self._reads_matrix else self._reader.rpartition(".")[0]
            shares = ((path if is_within(path, scope) else scope, 1.0),)
        return self._noted(scope, Place(phase, shares))

    def _scope(self, node: int | None) -> tuple[str, Shares]:
        if self._scopes:
            return self._scopes[-1], ((self._scopes[-1], 1.0),)
        index = len(self._bounds) if node is None else bisect.bisect_right(self._bounds, node)
        return self._origins[index] if index < len(self._bounds) else ("", ROOT)

    def _noted(self, scope: str, place: Place) -> Place:
        """An op's node is made just before the op is seen. Each thread counts its own."""
        if threading.get_ident() == self._thread and (bound := internals.next_node_number()) > self._bounds[-1]:
            self._bounds.append(bound)
            self._origins.append((scope, place.shares))
        return place
