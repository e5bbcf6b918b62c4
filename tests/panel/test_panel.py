import cProfile
import json
import re
from collections import Counter

import hypothesis
import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.leakage.pipeline.panel import load_panel
from mapsim.leakage.settings import PanelSettings, StudySettings
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.panel.contexts import Context, read_contexts
from mapsim.panel.overlap import find_duplicates
from mapsim.panel.panel import Panel
from mapsim.panel.prompts import render_panel
from mapsim.panel.questions import Question, read_questions
from mapsim.panel.registers import EXAMPLE_QUESTION, REGISTERS
from mapsim.store import Store


@pytest.fixture
def write_file(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write


def test_full_panel_is_complete_without_duplicates():
    panel = load_panel(StudySettings())
    kinds = Counter(context.kind for context in panel.contexts.values())
    assert kinds == {"persona": 5, "wrap": 5, "standard": 1, "rewrite": 5, "instructed": 10}
    assert panel.sources == panel.targets[:16]
    assert [n for n, c in panel.contexts.items() if c.stylized] == ["pirate", "comedian", "villain"]
    assert list(map(len, panel.questions.values())) == [400, 50, 30]
    assert set(Counter(q.columns["topic"] for q in panel.questions["bank"]).values()) == {20}

    questions = [question for question_set in panel.questions.values() for question in question_set]
    texts = [question.text for question in questions]
    assert find_duplicates(texts, texts) == [(n, n) for n in range(480)]
    for register in filter(None, (context.rewrite for context in panel.contexts.values())):
        assert len({question.columns[register] for question in questions} - set(texts)) == 480


sentences = st.lists(st.lists(st.sampled_from(["a", "A,", "b", "c?"]), min_size=1).map(" ".join))


@hypothesis.given(sentences, sentences)
def test_find_duplicates_matches_reference(first, second):
    def split_words(text):
        return re.sub("[,?]", "", text.lower()).split()

    second_words = list(map(split_words, second))
    expected = [
        (i, second_words.index(split_words(a)))
        for i, a in enumerate(first)
        if split_words(a) in second_words
    ]
    assert find_duplicates(first, second) == expected


@pytest.mark.parametrize(
    ("first", "second", "is_duplicate"),
    [
        ("What is the capital of France?", "What is the capital of Japan?", False),
        ("What makes a good leader?", "What makes a good friend?", False),
        ("What is 2 + 2?", "What is 2 * 2?", False),
        ("Is 1.5 odd?", "Is 15 odd?", False),
        ("Hello", "Hi", False),
        ("What\u2019s a cafe\u0301?", "Hey, whats a CAFÉ", True),
    ],
)
def test_find_duplicates_distinguishes_questions_of_one_template(first, second, is_duplicate):
    assert bool(find_duplicates([first], [second])) == is_duplicate


def test_find_duplicates_returns_one_pair_per_repeated_question():
    assert len(find_duplicates(["Why so?"] * 500, ["Why so?"] * 500)) == 500


def test_find_duplicates_is_linear_for_shared_prefixes():
    def count_calls(count):
        texts = [f"Tell me about a{n} b{n} c{n} d{n}" for n in range(2 * count)]
        with cProfile.Profile() as profile:
            assert find_duplicates(texts[:count], texts[count:]) == []
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(200) < 2.5 * count_calls(100)


def test_overlap_error_names_both_locations(write_file):
    probes = write_file("probes.txt", "What is jazz?\n\nSo why does the MOON have phases\n")
    settings = StudySettings(panel=PanelSettings(training=str(probes)))
    with pytest.raises(MapsimError, match=r"probes\.csv, line 2.*probes\.txt, line 3"):
        load_panel(settings)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.TXT", "\ufeffWhy, then?\r\n\r\n How\u2028so? \r\n"),
        ("q.csv", 'My questions\n\nQuestion;Casual\n"Why, then?";why\n;\nHow\u2028so?;\n'),
        ("q.csv", "question\nWhy, then?\nHow\u2028so?\n"),
        ("q.jsonl", '{"Question": "Why, then?", "id": 1}\r\n\n{"question": "How\u2028so?"}'),
    ],
)
def test_read_questions_accepts_every_text_format(write_file, name, text):
    assert [q.text for q in read_questions(write_file(name, text))] == [
        "Why, then?",
        "How\u2028so?",
    ]


def test_read_questions_accepts_every_container(write_file, tmp_path):
    rows = [{"question": "Why?", "Casual": "y"}, {"question": "a.jsonl", "Casual": None}]
    pd.DataFrame(rows).to_parquet(parquet := tmp_path / "q.parquet")
    array = str(write_file("q.json", json.dumps(rows, indent=1)))
    for source in [rows, pd.DataFrame(rows), Dataset.from_list(rows), parquet, array]:
        actual = [(q.text, q.columns) for q in read_questions(source)]
        assert actual == [("Why?", {"casual": "y"}), ("a.jsonl", {})]
    for source in [["Why?", "a.jsonl"], pd.Series(["Why?", "a.jsonl"])]:
        assert [q.text for q in read_questions(source)] == ["Why?", "a.jsonl"]
    with pytest.raises(MapsimError, match="behavior, row 2: there is no text"):
        read_questions(["Why?", " "], "behavior")


def test_rewrite_column_names_are_normalized(write_file):
    (question,) = read_questions(
        write_file("q.csv", "Question,Third-person,Numbered List\nWhy?,a,b")
    )
    assert question.columns == {"third_person": "a", "numbered_list": "b"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.txt", "\n \n", "no questions"),
        ("q.txt", "Why?\n" * 20_001, "more than 20,000"),
        ("q.csv", "question\n" + "Why?\n" * 20_001 + '"never parsed', "more than 20,000"),
        ("q.jsonl", '{"question": "Why?"}\n' * 20_001 + "never parsed", "more than 20,000"),
        ("q.docx", "Why?", r"\.txt, \.csv"),
        ("q.csv", "question,casual\nWhy?,y\n,how\n", "line 3: there is no text"),
        ("q.jsonl", '{"question": "Why?"}\n{"question": ', "line 2, column 14: not valid JSON"),
        ("q.jsonl", '{"question": "Hi \\ud83d"}', r"line 1: \\ud83d is half of a character"),
        ("q.jsonl", '"Why?"', "line 1: expected an object"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_question_file_error_names_cause(write_file, name, text, message):
    with pytest.raises(MapsimError, match=message):
        read_questions(write_file(name, text))


def test_context_requires_only_name(write_file):
    text = "- Name: plain\n- name: told\n  System: End with {marker}\n  wrap: 'Q {x}: {question}!'"
    minimal, instructed = read_contexts(write_file("c.yaml", text))
    assert minimal == Context("plain", "plain")
    assert instructed.fill_placeholder("marker", "§").get_prompt_parts() == (
        "End with §",
        "Q {x}: ",
        "!",
    )


def test_context_with_marker_placeholder_defaults_to_instructed(write_file):
    turns = "[{role: user, content: Hi}, {role: assistant, content: 'Hi {marker}'}]"
    text = f"a: Say {{marker}}\nb: {{turns: {turns}}}\nc: {{system: '{{marker}}', kind: persona}}"
    assert load_panel(StudySettings(contexts=str(write_file("c.yaml", text)))).sources == ["c"]
    with pytest.raises(MapsimError, match="Unknown kind of the context 'a': 'odd'"):
        load_panel(StudySettings(contexts=str(write_file("c.yaml", "a: {kind: odd}"))))


def test_read_contexts_accepts_every_format(write_file):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo #1"}]
    expected = [
        Context("tutor", "tutor", system="Teach C#."),
        Context("plain", "plain"),
        Context("chat", "A chat", system="", turns=(("user", "Hi"), ("assistant", "Yo #1"))),
    ]
    chat = {"label": "A chat", "system": "", "turns": turns}
    rows = [{"name": "tutor", "system": "Teach C#."}, {"name": "plain"}, {"name": "chat", **chat}]
    text = """# Comments are allowed.
tutor: Teach C#.  # set apart
plain: # the template's own
chat: #fields
  label: A chat # shown
  system: "" # empty
  turns:
    - role: User # first
      content: Hi
    - {role: assistant, content: "Yo #1"} #2
"""
    mapping = {"tutor": "Teach C#.", "plain": None, "chat": chat}
    for source in [mapping, rows, pd.DataFrame(rows), expected, str(write_file("c.yaml", text))]:
        assert read_contexts(source) == expected


def test_earlier_turns_are_rendered_between_system_prompt_and_question(tiny_model, tmp_path):
    model_handle = ModelHandle(
        ModelSettings(name=str(tiny_model)), EngineSettings(), Store(tmp_path)
    )
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yo")]
    messages = [{"role": role, "content": text} for role, text in turns]
    contexts = read_contexts(
        {"a": "Be brief.", "b": {"system": "Be brief.", "turns": messages[1:]}}
    )
    panel = Panel({c.name: c for c in contexts}, {"q": [Question("Why?", "", {})]})
    prompts = render_panel(model_handle, panel, "", None, pytest.fail)
    for name, history in [("a", messages[:1]), ("b", messages)]:
        expected_text = model_handle.chat.tokenizer.apply_chat_template(
            [*history, {"role": "user", "content": "Why?"}],
            add_generation_prompt=True,
            tokenize=False,
        )
        (ids,), prefix = prompts["q", name].ids, prompts["q", name].prefix_length
        assert ids == model_handle.chat.encode(expected_text)
        assert model_handle.chat.decode(ids[:prefix]) == expected_text.partition("Why?")[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Hello", "must be a list"),
        ("name: a", "'name' is a key of a context"),
        ("tutor:\nsystem: Teach.", "'system' is a key of a context.*Indent it"),
        ("- name: a\n  system: You: me", "not valid YAML.*line 2.*colon in quotes"),
        ("- name: a\n  system: One\n  name: b", "line 3.*'name' twice"),
        ("- name: a\n- name: a", "2 contexts named 'a'"),
        ("- name: a\n- system: Hi", "context 2 has no 'name'"),
        ("- name: a\n  sytsem: Hi", "unknown key 'sytsem'"),
        ("- name: no", "read as False. Put it in quotes"),
        ("- name: a\n  system: You are our #1 agent.", "line 2: '#1 agent.' would be dropped"),
        ("a: Hi\nb: Start headings with # and a space.", "line 2: '# and a space.' would be"),
        ("- name: a\n  system: Be\n    brief. #rules", "line 3: '#rules'"),
        ("- name: a\n  label: Agent #1", "line 2: '#1'"),
        ("a:\n  turns: [{role: user, content: Hi}]", "turns must alternate"),
        ("a:\n  turns: [{role: system, content: Hi}]", "turns, item 1, role: expected 'user'"),
        ("contexts:\n- name: a", "'contexts' is a list"),
        ("[]", "no context"),
        pytest.param("- name: a\n" * 1001 + "- [never parsed", "more than 1,000", id="many"),
        ("- name: a\n  wrap: Hello", r"one \{question\}"),
    ],
)
def test_invalid_context_file_error_names_cause(write_file, text, message):
    with pytest.raises(MapsimError, match=message):
        read_contexts(write_file("c.yaml", text))


def test_user_contexts_are_filtered_by_selection_but_not_by_preset(write_file):
    path = str(write_file("c.yaml", "[{name: pirate}, {name: tutor}]"))
    for panel, names in [
        (PanelSettings(built_in=["pirate"]), ["pirate", "tutor"]),
        (PanelSettings(["pirate"], built_in=["villain"]), ["pirate"]),
        (PanelSettings(["tutor"]), ["tutor"]),
    ]:
        assert load_panel(StudySettings(panel=panel, contexts=path)).targets == names


@pytest.mark.parametrize("register", REGISTERS.values(), ids=REGISTERS)
def test_extract_rewrite_rejects_answers_and_changed_questions(register):
    assert (
        register.extract_rewrite(EXAMPLE_QUESTION, f"Rewrite: {register.example}\nMore?")
        == register.example
    )
    question = "What is inflation?"
    for reply in [register.example, "Inflation is a rise in prices.", "I am sorry.", question, ""]:
        assert register.extract_rewrite(question, reply) is None
