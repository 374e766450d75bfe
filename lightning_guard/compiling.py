"""`torch.compile` under DDP. Nothing here touches the model, so checkpoint keys stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_guard import _torch
from lightning_guard.finding import WARNING, Fault
from lightning_guard.sites import Site
from lightning_guard.wording import summary


@contextmanager
def guarded(action: str, report: Callable[[Fault], None]) -> Iterator[None]:
    """Carry out a `CompileGuard`'s action for the length of a DDP run."""
    told: set[str] = set()

    def tell(problem: str, advice: str) -> None:
        if advice not in told:
            told.add(advice)
            report(Fault("compile-ddp", problem, advice, WARNING, Site.here(), topic=advice))

    def on_compiled_call() -> None:
        if action == "disable":
            tell(
                "Compiled code is run eagerly, because the strategy is DDP.",
                'To compile it, use CompileGuard(action="auto").',
            )
        else:
            problem = "Compiled code runs under DDP, whose graph splitter fails on some models."
            tell(
                problem,
                'If it does, CompileGuard(action="auto") turns off the splitter alone, and "disable" all compilation.',
            )

    def compile_frame(compile_: Callable[[], Any]) -> Any:
        """The frame has not begun to run, so trying again repeats nothing."""
        try:
            return compile_()
        except _torch.compile_failure() as error:
            cause, splits = summary(getattr(error, "inner_exception", error)).splitlines()[0], _torch.splits_graphs()
        if splits:
            stack.enter_context(_torch.compiler_setting(optimize_ddp=False))
            try:
                compiled = compile_()
            except _torch.compile_failure():
                pass
            else:
                problem = (
                    f"DDP's graph splitter failed: {cause}\n"
                    "It is off for this run. The model is still compiled, and its all-reduce overlaps less."
                )
                tell(problem, "To spare the retry, set torch._dynamo.config.optimize_ddp = False.")
                return compiled
        tell(
            f"Compilation failed under DDP: {cause}\nThis code runs eagerly instead.",
            "Run it without the guard to see the compiler's whole error.",
        )
        with _torch.compiler_setting(suppress_errors=True):
            return compile_()

    with ExitStack() as stack:
        if action == "auto":
            stack.enter_context(_torch.frame_compiles_wrapped(compile_frame))
        else:
            stack.enter_context(_torch.compiled_calls_observed(on_compiled_call))
        if action == "disable":
            stack.enter_context(_torch.eager())
        yield
