import gzip

import numpy as np
import pytest

from pyrometer.data.bif import parse_bif, read_bif
from pyrometer.data.network import Node
from pyrometer.errors import InputError

NAMES = ["yes", "None", "<5", "12+", ">=7.5", "Asy/Patch", "007", "table", "property", "größe", "高", "a b"]
SMALL = """network n { }
variable a { type discrete [ 2 ] { on, off }; }
variable b { type discrete [ 2 ] { on, off }; }
probability ( a ) { table 0.2, 0.8; }
probability ( b | a ) {
  (on) 0.1, 0.9;
  (off) 0.7, 0.3;
}
"""


def random_network(random):
    network = {}
    for place in range(random.integers(1, 7)):
        parents = tuple(random.permutation(list(network))[: random.integers(4)].tolist())
        states = tuple(random.permutation(NAMES)[: random.integers(2, 5)].tolist())
        shape = [len(network[parent].states) for parent in parents]
        network[f"node-{place}"] = Node(states, parents, random.dirichlet(np.ones(len(states)), shape))
    return network


def written(network, random):
    """`network` in a random mixture of the spellings that other programs write."""
    quote = random.choice(['"', ""])

    def names(items):
        return (" " if quote else ", ").join(f"{quote}{item}{quote}" for item in items)

    def numbers(values):
        return random.choice([", ", " ", ","]).join(map(repr, values.ravel().tolist())) + ";"

    blocks = []
    for name, node in network.items():
        extra = random.choice(["", "property position = (1, 2);", 'property "a; {b}";', "/* a\n} */"])
        kind = f"type discrete[{len(node.states)}] {{ {names(node.states)} }};"
        blocks.append(f"variable {names([name])} {{ {kind} {extra} }} // {{ note")
        if node.parents and random.random() < 0.6:
            rows = []
            for row in np.ndindex(node.table.shape[:-1]):
                key = names(network[p].states[i] for p, i in zip(node.parents, row, strict=True))
                rows.append(f"{f'({key})' if rows else 'default'} {numbers(node.table[row])}")
        else:
            rows = [f"table {numbers(np.moveaxis(node.table, -1, 0))}"]
        bar = "|" if node.parents and not quote else ""
        head = f"probability ( {names([name])} {bar} {names(node.parents)} )"
        blocks.append(head + " {\n" + "\n".join(random.permutation(rows)) + "}")
    text = "\n".join(['network "x" { property a b; }', *random.permutation(blocks)])
    return text.replace("\n", random.choice(["\n", "\r\n", "\r"]))


def test_any_spelling_reads_back_the_same():
    for seed in range(100):
        random = np.random.default_rng(seed)
        network = random_network(random)
        found = parse_bif(written(network, random))
        assert found.keys() == network.keys()
        for place, (name, node) in enumerate(found.items()):
            assert (node.states, node.parents) == (network[name].states, network[name].parents)
            assert set(node.parents) <= set(list(found)[:place])
            np.testing.assert_allclose(node.table, network[name].table)


def test_damage_gives_a_valid_network_or_a_clear_error():
    refused = 0
    for seed in range(400):
        random = np.random.default_rng(seed)
        text = written(random_network(random), random)
        at = random.integers(len(text))
        damaged = text[:at] + random.choice(["", *'{}();,|"-9e']) + text[at + random.choice([0, 1, 9, 10**6]) :]
        try:
            assert all(np.allclose(node.table.sum(-1), 1) for node in parse_bif(damaged).values())
        except InputError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("( a ) { table 0.2, 0.8;", "( a | b ) { default 0.2, 0.8;", "cycle: a -> b -> a"),
        ("(off) 0.7, 0.3;", "", r"no row for \(off\)"),
        ("(off)", "(on)", "Line 7.*given twice"),
        ("(off)", "(of)", "Did you mean 'off'"),
        ("0.7, 0.3", "0.7, 0.4", "Line 7.*sum to 1"),
        ("0.7, 0.3", "0,7, 0,3", "expected 2 probabilities but found 4"),
        ("0.7, 0.3", "nan, 0.3", "sum to 1"),
        ("b | a", "b | c", "Unknown variable 'c'"),
        ("0.3;\n}", "0.", "cut off"),
        ("variable b", "variable a", "declared twice"),
    ],
)
def test_errors_name_the_fault(old, new, message):
    with pytest.raises(InputError, match=message):
        parse_bif(SMALL.replace(old, new))


def test_files(tmp_path):
    (tmp_path / "a.bif.gz").write_bytes(gzip.compress(SMALL.encode("utf-8-sig")))
    assert read_bif(tmp_path / "a.bif.gz")["b"].table[1, 0] == 0.7
    with pytest.raises(InputError, match="No such file"):
        read_bif(tmp_path / "missing.bif")


def test_a_few_bytes_cannot_fill_memory():
    names = [f"n{i}" for i in range(40)]
    text = "".join(f"variable {name} {{ type discrete [2] {{ a, b }}; }}" for name in names)
    text += "".join(f"probability ({' '.join(names[i:])}) {{ default 0.5 0.5; }}" for i in range(40))
    with pytest.raises(InputError, match="limit"):
        parse_bif(text)


def test_a_damaged_gzip_is_named(tmp_path):
    packed = gzip.compress(b"network n {}" * 50)
    (tmp_path / "n.bif.gz").write_bytes(packed[:10] + b"\xff" * 20 + packed[30:])
    with pytest.raises(InputError, match=r"Cannot read .*n\.bif\.gz"):
        read_bif(tmp_path / "n.bif.gz")
