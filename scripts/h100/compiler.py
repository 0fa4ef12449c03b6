"""XLA's compiler for an H100, which needs no driver, and what its output would launch."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

_KERNELS = ("fusion", "copy", "sort", "fft", "triangular-solve", "scatter", "custom-call")


class Cost(NamedTuple):
    """Kernels and library calls, and the times that the host waits to decide what comes next."""

    launches: float = 0
    waits: float = 0


def total(costs):
    return Cost(*map(sum, zip(Cost(), *costs, strict=True)))


def times(count, cost):
    return Cost(count * cost.launches, count * cost.waits)


@cache
def _card():
    jax.devices()  # Loads the plugin.
    config = Path(__file__).with_name("card.txtpb").read_text()
    found = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(found.devices, "d"), jax.P())


def compile_for_h100(jitted, *arrays):
    def placed(array):
        kind = jax.typeof(array)
        weak = kind.weak_type
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=_card(), weak_type=weak)

    with jax.default_device(None):
        return jitted.lower(*jax.tree.map(placed, arrays)).compile()


def instructions(compiled):
    """The right-hand sides of each computation's instructions. The first to run is "ENTRY"."""
    found, name = defaultdict(list), None
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.\-]+) \(.*\{$", line):
            name = "ENTRY" if header[1] else header[2]
        elif line.startswith("  ") and " = " in line:
            found[name].append(line.split(" = ", 1)[1])
    return found


def cost_of(compiled, trips):
    """``trips`` gives, for a named loop, its mean trips, and for a branch how often it is true.

    Any other loop of unknown length counts one trip, and any other branch its costliest side.
    """
    computations = instructions(compiled)

    def called(line, *roles):
        lists = (re.findall(role + r"=\{?(%[\w.\-]+(?:, %[\w.\-]+)*)", line) for role in roles)
        names = [name[1:] for found in lists for own in found for name in own.split(", ")]
        return [total(map(of_instruction, computations[name])) for name in names]

    def of_instruction(line):
        operation = re.search(r" ([a-z][a-z\-]*)\(", line)[1]
        site = re.search(r'op_name="[^"]*(site_\w+)\)*/(?:while|cond)"', line)
        seen = trips.get(site[1]) if site else None
        if operation == "while":
            test, body = called(line, "condition", "body")
            if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
                return times(int(known[1]), body)
            count = 1 if seen is None else seen
            return total([times(count, body), times(count + 1, total([test, Cost(0, 1)]))])
        if operation == "conditional":
            sides = called(line, "false_computation", "true_computation", "branch_computations")
            taken = [max(sides)] if seen is None else map(times, (1 - seen, seen), sides)
            return total([*taken, Cost(0, 1)])
        return (
            total(called(line, "to_apply")) if operation == "call" else Cost(operation in _KERNELS)
        )

    return total(map(of_instruction, computations["ENTRY"]))
