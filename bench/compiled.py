"""Compiles for a GPU that is not here, and counts what the compiled program would do.

It needs `jax[cuda13]` and `JAX_PLATFORMS=cpu`. Nothing is run.
"""

import collections
import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from hatrix._execution.hardware import compiling_for

# From NVIDIA's data sheets: compute capability, multiprocessors, float32 units in each, GHz,
# GiB, GB/s, MiB of L2 cache, and for one multiprocessor KiB of shared memory and threads.
CARDS = {
    "T4": ((7, 5), 40, 64, 1.59, 16, 320, 4, 64, 1024),
    "A100": ((8, 0), 108, 64, 1.41, 80, 2039, 40, 164, 2048),
    "H100": ((9, 0), 132, 128, 1.98, 80, 3352, 50, 228, 2048),
}


@functools.cache
def card(name):
    """A device to compile for."""
    (major, minor), cores, units, clock, memory, bandwidth, cache, shared, threads = CARDS[name]
    figures = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "core_count": cores,
        "fpus_per_core": units,
        "clock_rate_ghz": clock,
        "device_memory_size": memory << 30,
        "memory_bandwidth": bandwidth * 10**9,
        "l2_cache_size": cache << 20,
        "shared_memory_per_core": shared << 10,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared - (major >= 8) << 10,
        "threads_per_core_limit": threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "block_dim_limit_x": 2**31 - 1,
    }
    figures |= {f"registers_per_{unit}_limit": 1 << 16 for unit in ("block", "core")}
    figures |= {f"block_dim_limit_{axis}": 2**16 - 1 for axis in "yz"}
    listed = " ".join(f"{key}: {value}" for key, value in figures.items())
    text = (
        f'platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 }} '
        f"gpu_device_info {{ {listed} }}"
    )
    return topologies.get_topology_desc(name, "cuda", target_config=text, topology="1x1x1").devices[
        0
    ]


def compile_for(name, function, *arguments):
    """Each argument is a shape and a dtype."""
    where = jax.sharding.make_single_device_sharding(card(name))
    types = [jax.ShapeDtypeStruct(*argument, sharding=where) for argument in arguments]
    with compiling_for(cpu=False):  # so that what is chosen before lowering is a GPU's choice too
        return jax.jit(function).lower(*types).compile()


class Figures(NamedTuple):
    """For ordinary models, which take the lighter side of each branch and are never redone."""

    passes: float
    """The bytes that kernels read from the arguments, over the input."""
    traffic: float
    """The bytes that kernels read and write anywhere, over the input."""
    scratch: int
    launches: int
    round_trips: int
    """The branches, and the tests of loops whose length is unknown. Those count as one step."""
    input: int


def figures(compiled, nbytes=None):
    """`nbytes` stands for the input of a program that draws its own."""
    memory = compiled.memory_analysis()
    nbytes = nbytes or memory.argument_size_in_bytes
    found = Program(compiled.as_text()).cost("ENTRY", lambda _: True)
    ratios = found["read"] / nbytes, found["moved"] / nbytes
    return Figures(*ratios, memory.temp_size_in_bytes, found["launches"], found["trips"], nbytes)


class Instruction(NamedTuple):
    type: str
    op: str
    operands: list
    text: str

    def called(self, key):
        return re.findall(r"%([\w.-]+)", re.search(key + r"=(\{.*?\}|\S+)", self.text)[1])

    def number(self, pattern):
        found = re.search(pattern, self.text)
        return found and int(found[1])


ARRAY = re.compile(r"[a-z]+?(\d*)\[([\d,]*)\](?:\{(\d+))?")
LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)")
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
PARTIAL = {"slice", "dynamic-slice", "gather"}
# Within a kernel, these are computed only at the places that later steps ask for.
ELEMENTWISE = {
    "bitcast",
    "convert",
    "select",
    "compare",
    "add",
    "subtract",
    "multiply",
    "and",
    "not",
}


def size(type):
    """The bytes of an array or a tuple."""
    arrays = ARRAY.findall(type)
    return sum(math.prod(shape(dims)) * int(bits or 8) // 8 for bits, dims, _ in arrays)


def shape(dims):
    return [int(length) for length in dims.split(",") if length]


def innermost(type):
    """The bytes along an array's fastest axis."""
    bits, dims, minor = ARRAY.findall(type)[0]
    return (shape(dims)[int(minor)] if minor else 1) * int(bits or 8) // 8


class Program:
    """The text of an optimised XLA program."""

    def __init__(self, text):
        self.bodies = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY|%\S+) .*\{$", line):
                body = self.bodies[header[1].lstrip("%")] = {}
            elif found := LINE.match(line):
                operands = re.findall(r"%([\w.-]+)", found[4])
                body[found[1]] = Instruction(found[2], found[3], operands, line)

    def cost(self, name, is_input):
        """`is_input(k)`: whether parameter k is an argument, or a list of that for a tuple."""
        body, inputs, total = self.bodies[name], {}, collections.Counter()
        for key, step in body.items():
            given = [inputs.get(operand) for operand in step.operands]
            if step.op == "parameter":
                inputs[key] = is_input(step.number(r"parameter\((\d+)"))
            elif step.op == "get-tuple-element":
                inputs[key] = given[0] and given[0][step.number(r"index=(\d+)")]
            elif step.op in ("tuple", "bitcast"):
                inputs[key] = given if step.op == "tuple" else given[0]
            elif step.op == "while":
                steps = step.number(r"known_trip_count\W+n\W+(\d+)")
                if steps is None:
                    steps = 0 if re.search(r'redo/while"', step.text) else 1
                    total.update(trips=steps + 1, launches=steps + 1)
                once = self.cost(*step.called("body"), given.__getitem__)
                total.update({what: steps * amount for what, amount in once.items()})
                inputs[key] = given[0]
            elif step.op == "conditional":
                names = step.called("(?:branch_computations|true_computation)")
                if len(names) == 1:
                    names += step.called("false_computation")
                sides = zip(names, given[1:], strict=True)
                costs = [self.cost(side, [own].__getitem__) for side, own in sides]
                total.update(min(costs, key=lambda cost: cost["launches"]), trips=1)
            elif step.op == "call":
                total.update(self.cost(*step.called("to_apply"), given.__getitem__))
            elif step.op not in FREE and not step.op.endswith("-done"):
                reads, written = self.accesses(step, body)
                read = sum(amount for amount, own in zip(reads, given, strict=True) if own is True)
                total.update(launches=1, read=read, moved=sum(reads) + written)
        return total

    def accesses(self, step, outer):
        """The bytes that a kernel reads of each operand, and those that it writes."""
        whole = [size(outer[operand].type) for operand in step.operands]
        if step.op != "fusion":
            return whole, size(step.type)
        body, written = self.bodies[step.called("calls")[0]], size(step.type)

        @functools.cache
        def share(key):
            """How much of an array the kernel reads. Part of a 32-byte sector costs all of it."""
            type, users = body[key].type, {k: u for k, u in body.items() if key in u.operands}
            total = 0 if users else 1
            for name, user in users.items():
                first = user.operands[0] == key
                if first and user.op in PARTIAL:
                    run = innermost(user.type)
                    wasted = min(innermost(type), max(run, 32)) / run
                    total += share(name) * size(user.type) / size(type) * max(wasted, 1)
                elif user.op in ELEMENTWISE:
                    total += share(name)
                elif not (first and user.op == "dynamic-update-slice"):
                    total += 1
            return min(total, 1)

        reads = list(whole)
        for key, inner in body.items():
            if inner.op == "parameter":
                k = inner.number(r"parameter\((\d+)")
                reads[k] = whole[k] * share(key)
            elif inner.op == "dynamic-update-slice":  # in place
                written -= size(inner.type) - size(body[inner.operands[1]].type)
        return reads, max(written, 0)
