"""Decides which norms and MLPs are fused, changing nothing, and then installs that."""

import re
from collections import Counter
from itertools import chain

import torch
from torch import nn

from zoo import compat
from zoo.errors import UnsupportedError
from zoo.inject.blocks.plan import Survey
from zoo.inject.blocks.probe import Read
from zoo.inject.match import is_served, join
from zoo.inject.placement import place
from zoo.inject.swap import Override, original_class, swap
from zoo.inject.traced.forms import TracedGatedMLP, TracedNorm
from zoo.inject.traced.site import SITE, Site, Sites, traced_forward

OVERRIDE: Override = ("forward", traced_forward)
MAX_MODULES, MAX_PARAMETERS = 12, 6  # of a gated MLP, with room for dropouts and activations
# A name decides only whether the report mentions a module that is left.
WORTH_A_MENTION = re.compile(r"(Norm|MLP|Mlp|FeedForward|FFN|Experts)(Gated)?$")
NOUNS = {TracedNorm.__name__: "norm", TracedGatedMLP.__name__: "gated MLP"}


class TracedPlan:
    def __init__(
        self, model: nn.Module, unserved: dict[str, str], sites: Sites, device: torch.device, read: Read | None = None
    ) -> None:
        """`unserved` has the reasons why parts of `model` run on no policy, by path."""
        self.sites: dict[nn.Module, Site] = {}
        self.found, self.reasons = Survey(), dict(unserved)  # each goes on to say what is fused after all
        for root, reason in unserved.items() if not compat.intercepting_mode() else ():
            part, before = model.get_submodule(root), len(self.found.fused)
            self._search(part, root, sites, device, _dtype_of(part, torch.float32), read)
            counts = Counter(list(self.found.fused.values())[before:])
            kinds = (f"{count} {NOUNS[name]}{'s' * (count > 1)}" for name, count in sorted(counts.items()))
            if said := " and ".join(kinds):
                self.reasons[root] = f"{reason}, so only {said} {'is' if counts.total() == 1 else 'are'} fused"

    def _search(
        self, module: nn.Module, path: str, sites: Sites, device: torch.device, dtype: torch.dtype, read: Read | None
    ) -> None:
        if module in self.sites:
            return
        cls, reason = original_class(module), "it holds more than a norm or a gated MLP does"
        if cls.__module__.startswith("torch."):  # torch's own norms are one op already
            reason = ""
        elif _is_small(module):
            try:
                site, own = Site(sites), _dtype_of(module, dtype)
                fit, _ = site.fit(module, own, device, read=read)
            except UnsupportedError as error:
                reason = str(error)
            else:
                self.sites[module], self.found.fused[path] = site, type(fit.form).__name__
                return
        before = len(self.sites)
        for name, child in module.named_children():
            if not is_served(child):
                self._search(child, join(path, name), sites, device, dtype, read)
        if path and reason and len(self.sites) == before and WORTH_A_MENTION.search(cls.__name__):
            self.found.skipped[path] = reason

    def mark(self) -> None:
        for module, site in self.sites.items():
            vars(module)[SITE] = site

    def install(self) -> None:
        """For inference."""
        for module in self.sites:
            swap(module, (OVERRIDE,))
        self.mark()
        place(nn.ModuleList(self.sites), huge_pages=True)


def survey(module: nn.Module, site: Site, model: nn.Module) -> Survey:
    """Of one traced module of `model`, as it stands now."""
    weight = next(chain(module.parameters(), model.parameters()), torch.empty(0))
    try:
        if mode := compat.intercepting_mode():
            raise UnsupportedError(mode)
        form = site.fit(module, weight.dtype, weight.device)[0].form
        site.summing_part(form)
    except UnsupportedError as error:
        return Survey(skipped={"": str(error)})
    return Survey(fused={"": type(form).__name__})


def _is_small(module: nn.Module) -> bool:
    inner = list(module.modules())
    return len(inner) <= MAX_MODULES and sum(1 for _ in module.parameters()) <= MAX_PARAMETERS


def _dtype_of(module: nn.Module, default: torch.dtype) -> torch.dtype:
    return next((x.dtype for x in module.parameters() if x.is_floating_point()), default)
