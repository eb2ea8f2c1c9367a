"""Which drafters a loaded model gets."""

from specgui.backends.base import Backend, HeadBackend
from specgui.backends.cpu.backend import CpuBackend
from specgui.model.heads.eagle import Eagle3
from specgui.model.heads.mtp import Mtp
from specgui.speculation.block_drafter import BlockDrafter
from specgui.speculation.costs import PassCosts
from specgui.speculation.cpu_drafter import CpuDrafter
from specgui.speculation.drafter import Drafter
from specgui.speculation.eagle_drafter import EagleDrafter
from specgui.speculation.lookup import LookupDrafter
from specgui.speculation.speculator import Speculator
from specgui.speculation.translation import Translator
from specgui.system.progress import Report, report_nothing


def speculator_for(
    target: Backend,
    draft: Backend | HeadBackend | None = None,
    translator: Translator | None = None,
    report: Report = report_nothing,
) -> Speculator:
    speculator = Speculator(target, PassCosts.of(target, report), [LookupDrafter()])
    if draft:
        speculator.add(drafter_for(target, draft, translator, report))
    return speculator


def drafter_for(
    target: Backend, draft: Backend | HeadBackend, translator: Translator | None, report: Report
) -> Drafter:
    if isinstance(draft, HeadBackend):
        return (EagleDrafter if isinstance(draft.head, Eagle3 | Mtp) else BlockDrafter)(target, draft)
    if isinstance(draft, CpuBackend):
        return CpuDrafter(draft, PassCosts.of(draft, report), target, translator)
    from specgui.backends.torch.backend import TorchBackend
    from specgui.speculation.torch_drafter import TorchDrafter

    if isinstance(draft, TorchBackend):
        return TorchDrafter(draft, PassCosts.of(draft, report), target, translator)
    from specgui.speculation.triton_drafter import TritonDrafter

    return TritonDrafter(draft, PassCosts.of(draft, report), target, translator)  # type: ignore[arg-type]
