import ast
import hashlib
import json
import re

import hypothesis
import pytest
from hypothesis import settings as hypothesis_settings

from mapsim.deposon.ledger.hash_chain import encode_ledger
from mapsim.deposon.ledger.records import generate_records
from mapsim.deposon.ledger.verify import verify_ledger
from mapsim.deposon.paths import scattering
from mapsim.deposon.paths.settings import PathSettings
from mapsim.errors import MapsimError
from tests.command import ROOT
from tests.deposon.paths import cases
from tests.deposon.paths.cases import DEFAULT, build_chain_graph, solve_graph


def write_records(records, path):
    content, digest = encode_ledger(records)
    path.write_bytes(content)
    return digest


def write_ledger(path, graphs, rules=DEFAULT, **settings):
    solutions = [solve_graph(graph, rules, 3.0, **settings) for graph in graphs]
    return write_records(generate_records(solutions, PathSettings(**settings), rules), path)


class LedgerEditor:
    def __init__(self, path):
        self.path = path
        self.digest = write_ledger(path, [build_chain_graph(2), None, build_chain_graph(1)])
        self.records = [json.loads(line) for line in path.read_text().splitlines()]

    def find_index(self, kind, occurrence=0):
        return [i for i, record in enumerate(self.records) if record["kind"] == kind][occurrence]

    def save(self, rehash=True):
        if rehash:
            unhashed = [{k: v for k, v in record.items() if k != "hash"} for record in self.records]
            write_records(unhashed, self.path)
        else:
            lines = [json.dumps(record, separators=(",", ":")) for record in self.records]
            self.path.write_text("\n".join(lines))
        return self.path

    def assert_rejected(self, index, message, rehash=True):
        with pytest.raises(MapsimError, match=rf"line {index + 1}\b.*{message}"):
            verify_ledger(self.save(rehash))


@pytest.fixture
def editor(tmp_path):
    return LedgerEditor(tmp_path / "ledger.jsonl")


with_and_without_rehash = pytest.mark.parametrize("rehash", [False, True])


def iterate_slots(value):
    """Yield a (container, key) pair for every nested value of a record."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_slots(value[key])


@with_and_without_rehash
def test_unmodified_ledger_verifies(editor, rehash):
    verification = verify_ledger(editor.save(rehash), editor.digest.upper())
    assert (verification.digest, verification.problems, verification.correct) == (
        editor.digest,
        3,
        1,
    )
    assert sum(verification.records.values()) == len(editor.records)
    assert verification.worst_imbalance < 1e-12


def test_hash_chain_matches_documented_algorithm(editor):
    digest = ""
    for line in editor.path.read_text().splitlines():
        unhashed = re.sub(r',"hash":"\w{64}"}$', "}", line)
        digest = hashlib.sha256((digest + unhashed).encode()).hexdigest()
    assert digest == editor.digest


@pytest.mark.parametrize("encoding", ['"detuning":0.00', '"detuning": 0.0', '"det\\u0075ning":0.0'])
def test_hash_covers_line_text_not_parsed_value(editor, encoding):
    editor.path.write_text(editor.path.read_text().replace('"detuning":0.0', encoding))
    with pytest.raises(MapsimError, match=r"line 1: .* does not match its hash"):
        verify_ledger(editor.path, editor.digest)


def test_bom_and_crlf_preserve_digest(editor):
    editor.path.write_text(editor.path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert verify_ledger(editor.path).digest == editor.digest


@pytest.mark.parametrize("number", ["NaN", "1e999"])
def test_non_finite_number_is_rejected(editor, number):
    editor.path.write_text(editor.path.read_text().replace('"gold":3.0', f'"gold":{number}'))
    with pytest.raises(MapsimError, match=r"line 2: 'gold'.*got (nan|inf)"):
        verify_ledger(editor.path)


@hypothesis_settings(max_examples=150)
@hypothesis.given(cases.graphs(), cases.any_rules, cases.any_settings)
def test_verifier_agrees_with_scorer_on_random_graphs(tmp_path_factory, graph, rules, settings):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    assert (
        verify_ledger(path, write_ledger(path, [graph], rules, **settings)).worst_imbalance < 1e-12
    )


def test_verifier_agrees_with_scorer_on_dense_and_cyclic_graphs(tmp_path):
    path = tmp_path / "dense.jsonl"
    verification = verify_ledger(
        path,
        write_ledger(
            path,
            [cases.build_layered_graph(12), cases.build_complete_graph(20), build_chain_graph(140)],
        ),
    )
    assert verification.records["cut"] > 1000


@with_and_without_rehash
def test_changed_number_is_rejected_with_its_line(editor, rehash):
    changed_count = 0
    for index, record in enumerate(editor.records):
        is_derived = record["kind"] not in ("settings", "problem")
        for container, key in iterate_slots(record) if is_derived else []:
            if type(original := container[key]) in (int, float):
                container[key] = original + 1e-10
                editor.assert_rejected(index, "expected", rehash)
                container[key], changed_count = original, changed_count + 1
    assert changed_count > 150


@with_and_without_rehash
@pytest.mark.parametrize(
    ("kind", "occurrence"), [("path", 0), ("path", 3), ("cut", 0), ("node", 2)]
)
def test_dropped_record_is_rejected(editor, kind, occurrence, rehash):
    del editor.records[index := editor.find_index(kind, occurrence)]
    editor.assert_rejected(index, "expected", rehash)


@with_and_without_rehash
def test_reordered_paths_are_rejected(editor, rehash):
    index = editor.find_index("path")
    editor.records.insert(index, editor.records.pop(index + 1))
    editor.assert_rejected(index, r"\(problem 1\): in the path record, path is", rehash)


@with_and_without_rehash
def test_changed_winner_is_rejected(editor, rehash):
    index = editor.find_index("winner")
    editor.records[index]["path"] = editor.records[editor.find_index("path")]["path"]
    editor.assert_rejected(index, "path is", rehash)


@with_and_without_rehash
def test_swapped_energy_fractions_are_rejected(editor, rehash):
    node = editor.records[index := editor.find_index("node", -2)]
    node["transmit"], node["reflect"] = node["reflect"], node["transmit"]
    assert node["transmit"] + node["reflect"] + node["dissipate"] == pytest.approx(1)
    editor.assert_rejected(index, "transmit is", rehash)


def test_ledger_from_forged_parameters_is_rejected(editor, monkeypatch):
    """The ledger is self-consistent and conserves energy, but uses a different trap coupling."""
    monkeypatch.setattr(scattering, "TRAP_PARAMETERS", (0.01, 0.0))
    monkeypatch.setattr(scattering, "compute_node_state", scattering.compute_node_state.__wrapped__)
    write_ledger(editor.path, [build_chain_graph(2)])
    with pytest.raises(MapsimError, match=r"line 9 .* coupling is 0\.0104\d*, expected 5\.2"):
        verify_ledger(editor.path)


def test_changed_graph_fails_hash_or_derived_records(editor):
    editor.records[1]["graph"]["types"]["N1"] = "trap"
    editor.assert_rejected(1, "does not match its hash", rehash=False)
    editor.assert_rejected(2, "coupling is")


def test_self_consistent_forgery_fails_only_digest_check(editor):
    editor.records[1]["graph"]["labels"]["N1"] = "99"
    assert not verify_ledger(editor.save()).digest_compared
    with pytest.raises(MapsimError, match=f"expected digest={editor.digest}"):
        verify_ledger(editor.path, editor.digest)
    with pytest.raises(MapsimError, match="64 hexadecimal digits"):
        verify_ledger(editor.path, "")


def test_end_record_must_be_present_and_last(editor):
    editor.records.append(editor.records[-1])
    editor.assert_rejected(len(editor.records) - 1, "after the end record")
    del editor.records[-2:]
    editor.assert_rejected(len(editor.records), "end record is missing")


@pytest.mark.parametrize(
    "invalid_value", [None, True, -1, 10**400, 1e308, "x", [], [[]], {"a": {}}, ...]
)
def test_mutated_record_verifies_or_raises_mapsim_error(editor, invalid_value):
    rejected_count = 0
    for kind in ["settings", "problem", "node", "cut", "path", "winner", "end"]:
        record = editor.records[index := editor.find_index(kind)]
        for slot_index in range(len(list(iterate_slots(record)))):
            editor.records[index] = json.loads(json.dumps(record))
            container, key = list(iterate_slots(editor.records[index]))[slot_index]
            container.pop(key) if invalid_value is ... else container.__setitem__(
                key, invalid_value
            )
            try:
                verify_ledger(editor.save(), editor.digest)
            except MapsimError:
                rejected_count += 1
        editor.records[index] = record
    assert rejected_count > 120


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: .*end record"),
        (b"\xff\xfe", "UTF-8"),
        (b"[1]", "line 1: .*object, got .1."),
        (b'{"kind": "settings", "form', "line 1, column 22.*JSON"),
        (b'{"kind": "settings", "format": 2}', "'format' must be 1, got 2"),
        (b'{"kind": "settings", "kind": "end"}', "'kind'"),
        (b'{"question": "?"}', "'settings', got None"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_non_ledger_file_raises_with_cause(tmp_path, content, message):
    (path := tmp_path / "x").write_bytes(content)
    with pytest.raises(MapsimError, match=message):
        verify_ledger(path)


def test_verifier_does_not_import_scoring_code():
    pending, seen = ["mapsim.deposon.ledger.verify"], set()
    for module in pending:
        seen.add(module)
        tree = ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))
        names = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        pending += [name for name in names if name.startswith("mapsim") and name not in seen]
    assert "mapsim.deposon.ledger.derive" in seen
    assert not [name for name in seen if ".paths" in name or name.endswith(".records")]
