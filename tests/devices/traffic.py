"""Reads from a compiled GPU program how many bytes its kernels read and write."""

import dataclasses
import math
import re

_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(,.*)?$")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}
_PARTIAL_READS = {"gather", "dynamic-slice", "slice"}
_UPDATES = {"scatter": 2, "dynamic-update-slice": 1}  # With the operand that is written.


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    size: int
    operation: str
    operands: list[str]
    attributes: str

    def called(self, key):
        return re.search(rf"\b{key}=%([\w.-]+)", self.attributes)[1]


def size_of(shape):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(int(each) for each in sizes.split(",") if each)
        for bits, sizes in arrays
    )


class Program:
    """`computations` holds the instructions of each by name, with its result last."""

    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%([\w.-]+) \(.*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]] = {}
            elif match := _INSTRUCTION.match(line):
                _, name, shape, operation, inside, attributes = match.groups("")
                operands = (
                    [inside] if operation == "parameter" else re.findall(r"%([\w.-]+)", inside)
                )
                current[name] = Instruction(name, size_of(shape), operation, operands, attributes)

    def only_loop(self):
        """The body of the program's one outer loop."""
        (loop,) = (i for i in self.computations["ENTRY"].values() if i.operation == "while")
        return loop.called("body")

    def moved(self, computation, turns=0):
        """The bytes that each instruction moves. A kernel reads whole all that it does not slice.

        Args:
          turns: How often each inner loop goes round.
        """
        instructions, moved = self.computations[computation], {}
        for each in instructions.values():
            if each.operation in _FREE:
                continue
            sizes = [instructions[name].size for name in each.operands]
            if each.operation == "while":
                moved[each.name] = turns * sum(self.moved(each.called("body")).values())
            elif each.operation == "fusion":
                moved[each.name] = self._fusion(each)
            else:
                moved[each.name] = each.size + sum(sizes)
        return moved

    def _fusion(self, fusion):
        inside = self.computations[fusion.called("calls")]
        parameters = [each for each in inside.values() if each.operation == "parameter"]
        updates = [each for each in inside.values() if each.operation in _UPDATES]
        kept = sum(u.size - inside[u.operands[_UPDATES[u.operation]]].size for u in updates)
        return fusion.size - kept + sum(_read(inside, each) for each in parameters)


def _read(instructions, array):
    """How much of `array` the instructions that use it read."""
    total = 0
    users = [each for each in instructions.values() if array.name in each.operands]
    for user in users:
        first = user.operands[0] == array.name
        if user.operation == "bitcast":
            total += _read(instructions, user)
        elif first and user.operation in _PARTIAL_READS:
            total += user.size
        elif not (first and user.operation in _UPDATES):
            return array.size
    return min(total, array.size) if users else array.size
