"""Which drafters a loaded model gets."""

from specgui.backends.base import Backend
from specgui.backends.cpu.backend import CpuBackend
from specgui.speculation.costs import PassCosts
from specgui.speculation.cpu_drafter import CpuDrafter
from specgui.speculation.drafter import Drafter
from specgui.speculation.lookup import LookupDrafter
from specgui.speculation.speculator import Speculator
from specgui.system.progress import Report, report_nothing


def speculator_for(target: Backend, draft: Backend | None = None, *, report: Report = report_nothing) -> Speculator:
    costs, drafters = PassCosts.of(target, report), list[Drafter]([LookupDrafter()])
    if isinstance(draft, CpuBackend):
        drafters.append(CpuDrafter(draft, PassCosts.of(draft, report), target.config.vocabulary))
    elif draft:
        from specgui.speculation.torch_drafter import TorchDrafter

        drafters.append(TorchDrafter(draft, PassCosts.of(draft, report), target.config.vocabulary))
    return Speculator(target, costs, drafters)
