"""Programs whose true score is known, for search.py. Each seed draws another of each kind."""

import random
import re
from dataclasses import dataclass, field

GENE = re.compile(r"^gene_(\d+) = (\d+)$", re.MULTILINE)
SEED_NOISE, OWN_NOISE = 0.3, 0.1  # what a repeat's seed does to every program, and all the rest


@dataclass
class Landscape:
    worth: list[list[float]]  # of each value of each gene; all start at 0, which is worth 0
    pairs: dict[tuple[int, int], float] = field(default_factory=dict)  # paid if both are set
    gap: str = "\n\n"  # with a blank line between them, edits of two genes merge
    is_noisy: bool = False

    def program(self):
        return "".join(f"gene_{gene:02} = 0{self.gap}" for gene in range(len(self.worth)))

    def score(self, program):
        values = [int(value) for _, value in GENE.findall(program)]
        alone = sum(worth[value] for worth, value in zip(self.worth, values, strict=True))
        return alone + sum(pay for (a, b), pay in self.pairs.items() if values[a] and values[b])

    def optimum(self):
        paired = (pay + self.worth[a][1] + self.worth[b][1] for (a, b), pay in self.pairs.items())
        return sum(map(max, self.worth)) + sum(paired)

    def edit(self, program, chance):
        """The blind proposer: a line, and that line with another value."""
        line = chance.choice(list(GENE.finditer(program)))
        values = len(self.worth[int(line[1])])
        value = (int(line[2]) + chance.randrange(1, values)) % values
        return line[0], f"gene_{line[1]} = {value}"

    def noise(self, seed, repeat, evaluation):
        if not self.is_noisy:
            return 0
        shared = random.Random(f"seed {seed} {repeat}").gauss(0, SEED_NOISE)
        return shared + random.Random(f"noise {seed} {evaluation}").gauss(0, OWN_NOISE)


def additive(chance, **keys):
    """16 genes of 4 values. Half of all changes gain, and gains add up."""
    return Landscape([[0, *(chance.uniform(-1, 1) for _ in range(3))] for _ in range(16)], **keys)


def switches(chance, pairs, duds, harmful=0, gains=0):
    """Genes that are on or off. Half of a pair costs a little, and so does a dud."""
    worth = [-chance.uniform(0.05, 0.15) for _ in range(2 * pairs + duds)]
    worth += [-chance.uniform(0.3, 1.5) for _ in range(harmful)]
    worth += [chance.uniform(0.1, 0.4) for _ in range(gains)]
    order = chance.sample(range(len(worth)), len(worth))
    paid = {
        (order.index(2 * pair), order.index(2 * pair + 1)): chance.uniform(0.7, 1.7)
        for pair in range(pairs)
    }
    return Landscape([[0, worth[kind]] for kind in order], paid)


LANDSCAPES = {
    "additive": additive,
    # Edits of neighbouring lines conflict in a merge.
    "adjacent": lambda chance: additive(chance, gap="\n"),
    "valleys": lambda chance: switches(chance, pairs=6, duds=4),
    "mixed": lambda chance: switches(chance, pairs=4, duds=4, harmful=8, gains=4),
    "noisy": lambda chance: additive(chance, is_noisy=True),
    "flat": lambda _: Landscape([[0] * 4] * 16, is_noisy=True),
}
