"""Reads the stand-in's record of a benchmark. tests/cuda-sim/record.cpp writes it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Event:
    """A launch, by its kernel's name, or else one of `HOST_EVENTS`."""

    event: str
    threads: int = 0
    shared_bytes: int = 0
    bytes: int = 0
    rows: int = 0
    rounds: int = 0
    pairs: int = 0
    longest: int = 0


HOST_EVENTS = {"allocate", "download", "profile", "release", "wait"}


@dataclass
class Step:
    """Everything from one sampling to the next. So a long prompt counts as one step."""

    events: list[Event]

    def named(self, prefix: str) -> list[Event]:
        return [event for event in self.events if event.event.startswith(prefix)]

    def launches(self) -> list[Event]:
        return [event for event in self.events if event.event not in HOST_EVENTS]

    def drafts(self) -> int:
        return len(self.named("best_tokens"))

    def rows(self) -> int:
        return max(event.rows for event in self.events)

    def longest_walk(self, kernel: str = "attend") -> int:
        return max(event.longest for event in self.named(kernel))


def parse(lines: Iterable[str]) -> list[Step]:
    steps: list[Step] = []
    events: list[Event] = []
    for line in lines:
        events.append(Event(**json.loads(line)))
        if events[-1].event == "shortlist":
            steps.append(Step(events))
            events = []
    # The benchmark also times single kernels, with waits of its own.
    return [step for step in steps if not step.named("profile")]


def typical(steps: list[Step]) -> Step:
    """The first steps of a kind run without CUDA graphs, and wait more often."""
    return sorted(steps, key=lambda step: len(step.events))[len(steps) // 2]
