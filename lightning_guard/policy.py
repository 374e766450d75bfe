"""What to do about a fault: the options `on_fault` and `ignore`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_guard.finding import ERROR, Fault
from lightning_guard.rules import RULES, Rule
from lightning_guard.sites import Site
from lightning_guard.wording import unknown

RAISE, SKIP, WARN, IGNORE = "raise", "skip", "warn", "ignore"

OnFault = str | dict[str, str]
Ignore = str | Sequence[str]


def _word(text: object) -> str:
    return str(text).strip().lower()


def parse_actions(on_fault: OnFault | None) -> dict[str, str]:
    """The action for each rule that is named, and for "default" if that is."""
    if on_fault is None:
        return {}
    given = on_fault if isinstance(on_fault, Mapping) else {"default": on_fault}
    actions = {_word(name): _word(action) for name, action in given.items()}
    for name, action in actions.items():
        if name != "default" and name not in RULES:
            raise ValueError(f"on_fault: {unknown('rule', name, [*RULES, 'default'])}")
        if action not in (RAISE, SKIP, WARN):
            raise ValueError(f"on_fault: {unknown('action', action, (RAISE, SKIP, WARN))}")
    return actions


@dataclass(frozen=True)
class Exemption:
    """An entry of `ignore`: `rule`, `rule@file.py` or `rule@file.py:LINE`."""

    rule: str
    file: str = ""
    line: int | None = None


def parse_exemptions(ignore: Ignore | None) -> list[Exemption]:
    exemptions = []
    for entry in [ignore] if isinstance(ignore, str) else ignore or ():
        name, at, place = (part.strip() for part in str(entry).partition("@"))
        if (name := _word(name)) not in RULES:
            raise ValueError(f"ignore: {unknown('rule', name, RULES)} A place is written as rule@file.py:LINE.")
        file, _, line = place.rpartition(":")
        if (at and not place) or (file.endswith(".py") and not line.isdecimal()):
            raise ValueError(f"ignore: cannot read the place in {entry!r}. Write it as {name}@file.py:LINE.")
        exemptions.append(Exemption(name, file, int(line)) if file and line.isdecimal() else Exemption(name, place))
    return exemptions


class Policy:
    """The rules that are on, and the action for each.

    Args:
        actions: For each callback that takes part, what `parse_actions` made of its options.
    """

    def __init__(self, actions: Mapping[str, Mapping[str, str]], exemptions: Sequence[Exemption] = ()) -> None:
        off = {exemption.rule for exemption in exemptions if not exemption.file}
        self.rules: dict[str, Rule] = {n: rule for n, rule in RULES.items() if rule.part in actions and n not in off}
        self.parts = frozenset(actions)
        self._actions, self._places = actions, [exemption for exemption in exemptions if exemption.file]
        self.skips = any(SKIP in chosen.values() for chosen in actions.values())

    def exempt(self, rule: str, site: Site | None) -> bool:
        if rule not in self.rules:
            return True
        return site is not None and any(e.rule == rule and site.is_at(e.file, e.line) for e in self._places)

    def action(self, fault: Fault) -> str:
        """A rule's own action comes first, then its symptom's, then the default. The default leaves warnings alone."""
        names = [name for name in (fault.rule, fault.symptom) if name]
        if any(self.exempt(name, fault.site) for name in names):
            return IGNORE
        for name in names:
            if chosen := self._actions[RULES[name].part].get(name):
                return chosen
        default = self._actions[RULES[fault.rule].part].get("default", RAISE)
        # A NaN loss stops nothing, but whoever skips bad steps wants it out of the logs too.
        return default if fault.severity == ERROR or (default == SKIP and "nonfinite-loss" in names) else WARN
