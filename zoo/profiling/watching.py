"""Watches modules, torch's operators and the native ops while a profile is on, and changes none of them."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zoo.compat import profiling as internals
from zoo.compat.settings import is_capturing
from zoo.observe import marks
from zoo.observe.collectives import through_shared_memory
from zoo.ops.abi import OP_NAMES, abi
from zoo.ops.cpu.memory import is_in_arena
from zoo.profiling.ledger import Ledger, Place
from zoo.profiling.native_work import native_work
from zoo.profiling.owners import Owners, plain_memory
from zoo.profiling.subject import Subject
from zoo.profiling.tensors import Tensors
from zoo.profiling.torch_work import PROJECTIONS, Formula, formula_for
from zoo.profiling.trace import Ranges
from zoo.profiling.whereabouts import Whereabouts
from zoo.profiling.work import Work

PLAIN = (Tensor, nn.Parameter)


class _Operator(NamedTuple):
    name: str
    formula: Formula | None
    parts: Callable[..., Any] | None
    makes_tensors: bool
    is_view: bool


class Watch(internals.LookingMode):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject, self.thread, self.ledger = subject, threading.get_ident(), Ledger(subject.device)
        self.tensors, self.uncounted = Tensors(subject.device, self.ledger.host_time), Counter[str]()
        self._owners = Owners(subject.paths)
        self._where, self._ranges = Whereabouts(self._owners), Ranges(subject.device)
        self._optimizers, self._operators = list(subject.optimizers), dict[Any, _Operator]()
        self._calls: list[nn.Module] = []
        self._backward_pass, self._is_launching, self._process = -1, False, os.getpid()

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.tensors.stop)
            # Dynamo would give up for good on code that it first meets under a dispatch mode.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(register_module_forward_pre_hook(_Looking(self._before_module)))
            stack.enter_context(register_module_forward_hook(_Looking(self._after_module), always_call=True))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            marks.listeners.append(self)
            marks.watcher = self
            stack.callback(marks.listeners.remove, self)
            stack.callback(setattr, marks, "watcher", None)
            stack.callback(self._ranges.close)
            stack.callback(self._where.phases.clear)  # an error may end the profile inside of one
            self._take_stock()
            stack.callback(self._take_stock)
            with self:
                yield

    # ---- Phases and modules ----

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        depth = len(self._where.phases)
        self._begin_phase(name)
        try:
            yield
        finally:
            while len(self._where.phases) > depth:  # an optimizer that raises calls no hook
                self._end_phase()

    def paused(self) -> AbstractContextManager[object]:
        return self.ledger if self._is_mine() else ExitStack()

    def _begin_phase(self, name: str) -> None:
        self._where.phases.append(name)
        self._ranges.open(name)
        self._take_stock()

    def _end_phase(self) -> None:
        if self._where.phases:
            self._where.phases.pop()
            self._ranges.close_last()
            self._take_stock()

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if self._is_mine():
            self._optimizers += [] if optimizer in self._optimizers else [optimizer]
            self._begin_phase("optimizer")

    def _after_step(self, *_: object) -> None:
        if self._is_mine():
            self._end_phase()

    def _take_stock(self, place: Place | None = None) -> None:
        with self.ledger:
            self.tensors.note_state(self.subject.parts, self._optimizers)
            self.tensors.look_at_gathered()
            self.ledger.move(place or self._where.now())

    def _before_module(self, module: nn.Module, args: object) -> None:
        if self._is_mine() and (path := self.subject.paths.get(module)) is not None:
            with self.ledger:
                self._calls.append(module)
                self._where.enter(path)
                self._move(self._where.now())
                self._ranges.open(path or self.subject.name)

    def _after_module(self, module: nn.Module, args: object, result: object) -> None:
        if self._is_mine() and module in self._calls:
            with self.ledger:
                while module in self._calls:  # Ctrl-C calls no hook
                    self._where.leave()
                    self._ranges.close_last()
                    if self._calls.pop() is module:
                        break
                self._move(self._where.now())

    # ---- Ops ----

    @contextmanager
    def launch(self, args: Any) -> Iterator[None]:
        if not self._is_mine():
            yield
            return
        with ExitStack() as stack:
            with self.ledger:
                work = native_work(args, self.subject.device)
                self._move(self._where.of(work, are_weights=True, is_model=True, has_matrix=work.is_projection))
                self.ledger.add(work)
                self._ranges.open(f"zoo::{OP_NAMES[args.op]}")
                stack.callback(self._after_launch)
                if args.op == abi.OP_EXCHANGE:
                    stack.enter_context(through_shared_memory("all_reduce", 4 * args.rows * args.total))
                self._is_launching = True
            yield

    def _after_launch(self) -> None:
        with self.ledger:
            self._is_launching = False
            self._ranges.close_last()
            self._move(self._where.now())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_mine():
            return func(*args, **kwargs)
        if not hasattr(func, "overloadpacket"):  # such as flex attention
            self.uncounted[func.__name__] += 1
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor or a quantized weight comes back here with plain tensors
        with self.ledger:
            operator = self._operators.get(func) or self._learn(func)
            operands = [x for x in args if type(x) in PLAIN and plain_memory(x) is not None]
            if not (operator.parts or self._is_launching):
                self._locate(operator, operands)
        if operator.parts:
            with self:
                return operator.parts(*args, **kwargs)
        result = func(*args, **kwargs)
        with self.ledger:
            if operator.formula:
                self._count(operator, operands, args, result)
            if operator.makes_tensors:
                self._follow(result, operator.is_view)
        return result

    def _learn(self, func: Any) -> _Operator:
        formula, name = formula_for(func), func.overloadpacket.__name__
        parts = None if formula else internals.parts_of_operator(func)
        is_view = func.is_view and name != "lift_fresh"  # which is all that a mode sees of `torch.tensor`
        self._operators[func] = _Operator(name, formula, parts, not internals.writes_in_place(func), is_view)
        return self._operators[func]

    def _locate(self, operator: _Operator, operands: list[Tensor]) -> None:
        is_product = operator.formula is not None
        weights = tuple((x.data_ptr(), _span(x) if is_product else 1) for x in operands)
        work = Work(weights=weights, is_projection=operator.name in PROJECTIONS, is_lookup="embedding" in operator.name)
        are_weights = bool(operands) and all(type(x) is nn.Parameter for x in operands)
        self._move(self._where.of(work, are_weights, is_product, has_matrix=any(x.ndim > 1 for x in operands)))

    def _count(self, operator: _Operator, operands: list[Tensor], args: Any, result: Any) -> None:
        assert operator.formula is not None
        try:
            flops = int(operator.formula(args, result))
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            self.uncounted[operator.name] += 1  # a form that the formula does not know must not stop the model
        else:
            self.ledger.add(Work(flops, sum(map(_span, operands)), operands[-1].dtype if operands else None))

    def _follow(self, result: Any, is_view: bool) -> None:
        phase, shares = self.ledger.place
        kind = "temporaries" if phase in ("backward", "optimizer") else "activations"
        for x in result if isinstance(result, (tuple, list)) else (result,):
            if type(x) not in PLAIN or plain_memory(x) is None or self.tensors.is_known(x):
                continue
            # A view shows memory that was there before, such as a data set's, or that was just taken from an arena.
            if not is_view or (is_in_arena(x) and not self._owners.is_weight(x.data_ptr())):
                self.tensors.made(x, kind, shares[0][0])

    def _move(self, place: Place) -> None:
        if (running := internals.running_backward_pass()) not in (-1, self._backward_pass) and not self._where.phases:
            self._backward_pass = running
            internals.after_backward_pass(lambda: self._take_stock(Place("other")))
        if place != self.ledger.place:
            self.tensors.look_at_gathered()
            self.ledger.move(place)

    def _is_mine(self) -> bool:
        """A GPU's backward pass runs in a thread of torch's, while the caller's waits."""
        if self.ledger.is_stopped or os.getpid() != self._process:  # a forked data loader may not touch CUDA
            return False
        device = self.subject.device
        is_ours = threading.get_ident() == self.thread
        is_ours = is_ours or (device.type == "cuda" and internals.running_backward_pass() != -1)
        return is_ours and not is_capturing(device)  # an event in a graph has no time


@dataclass(frozen=True)
class _Looking:
    """A module hook that changes nothing, so zoo need not take its slow path for it."""

    hook: Callable[..., None]
    zoo_only_looks = True

    def __call__(self, *args: Any) -> None:
        self.hook(*args)


def _span(x: Tensor) -> int:
    """Its bytes, which for a tensor that is broadcast are fewer than its shape says."""
    return min(x.nbytes, x.untyped_storage().nbytes())
