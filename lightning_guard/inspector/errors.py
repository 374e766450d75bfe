"""What kind of fault an exception is, before any step is run again."""

from typing import Any

from lightning_guard import batches, devices
from lightning_guard.finding import Fault, lines
from lightning_guard.inspector.lens import Modules
from lightning_guard.ranks.agreement import unused_parameters
from lightning_guard.record import Largest, Record
from lightning_guard.samples import failures, tracking, unpicklable
from lightning_guard.samples.naming import Naming
from lightning_guard.sites import Site, error_stack
from lightning_guard.wording import summary


def symptom_of(
    error: Exception, trainer: Any, in_step: bool, naming: Naming, largest: Largest, record: Record | None
) -> Fault | None:
    """None for an exception that has nothing to do with a step, its batch or the device."""
    module, device = trainer.lightning_module, trainer.strategy.root_device
    if death := tracking.dead_worker(error):
        return _fatal(failures.worker_fault(*death, naming))
    if source := tracking.failed_source(error):
        return _fatal(source.fault or failures.load_fault(error, source, naming))
    if fault := unpicklable.fault_of(error):
        return _fatal(fault)
    held = record.contents() if record else ""
    if devices.is_out_of_memory(error, device):
        sizes = largest.compared_with(record.batch) if record else ""
        advice = (
            "Use a smaller batch with gradient accumulation, cap the size of samples, "
            "or free the device of other processes."
        )
        problem = lines(f"Out of memory. {summary(error).splitlines()[0][:160]}", devices.memory(device), sizes)
        return _fatal(Fault("out-of-memory", problem, advice, site=Modules(module).site(error_stack(error)), data=held))
    if devices.is_device_error(error):
        place = Site.of(error_stack(error)).location
        late = f"It surfaced at {place}. A GPU reports errors late, so that need not be the cause." if place else ""
        return _fatal(
            Fault("device-error", lines(summary(error).splitlines()[0], late, devices.memory(device)), data=held)
        )
    if fault := unused_parameters(error, module):
        return _fatal(fault)
    if in_step:
        return Modules(module).error_fault(error)
    if record is not None and any("batch_transfer" in frame.f_code.co_name for frame, _ in error_stack(error)):
        problem = lines(
            summary(error), f"It was raised while the batch was transferred: {batches.shapes(record.batch)}."
        )
        return _fatal(Fault("step-error", problem, site=Site.of(error_stack(error)), data=held))
    return None


def _fatal(fault: Fault) -> Fault:
    fault.survivable = False
    return fault
