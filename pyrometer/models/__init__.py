"""The named scenarios. A new one is a folder and one line in this table."""

from pyrometer.inference.scenario import Scenario

SCENARIOS: dict[str, type[Scenario]] = {}
