"""The answer viewer, in Chromium. Its filters are compared with a reference in plain Python."""

import base64
import json
import time
import zlib
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapsim.report.answer_viewer import AnswerViewer, encode_answers
from mapsim.report.content import Report, Section
from mapsim.report.html_report import write_report
from mapsim.report.result import Result
from tests.browser import needs_chromium, open_browser_page

COLUMNS = ["model", "context", "question", "sample", "greedy", "text", "truncated"]
BEHAVIORS, CONTEXTS, PAGE_SIZE = ["refusal", "words"], ["nimbus", "plain", "pirate"], 20
MARKUP_TEXTS = [
    "</script><script>window.injected = 1</script>",
    "<!-- <script>",
    "line\u2028separator\u2029 \0 😀",
    '<img src=x onerror="window.injected = 1"> &amp; {{ 7 * 7 }}',
]
READ_STATE = """(async () => {
  const viewer = document.querySelector(".viewer");
  while (viewer.ariaBusy !== "false") await new Promise(resolve => setTimeout(resolve, 5));
  const readTexts = (parent, selector) =>
    [...parent.querySelectorAll(selector)].map(element => element.textContent);
  return {
    status: viewer.querySelector("output").textContent,
    options: readTexts(viewer, "[name=behavior] option, [name=context] option"),
    pairs: [...viewer.querySelectorAll("article")].map(article => ({
      question: readTexts(article, ".question")[0],
      texts: readTexts(article, ".text, .missing"),
      tags: [...article.children].map(child => readTexts(child, ".tag")),
    })),
  };
})()"""


def make_viewer(completions, **options):
    return AnswerViewer("answers", "Every answer.", completions, completions=completions, **options)


def write_viewer(viewer, directory):
    return write_report(Report("Title", [], [Section("Answers", [viewer])]), directory)


def set_filters(page, /, **values):
    """Set controls by name, as a reader does, and return the state once it is rendered."""
    page.evaluate_script(f"""for (const [name, value] of Object.entries({json.dumps(values)})) {{
      const control = document.querySelector(`.viewer [name=${{name}}]`);
      control.value = value;
      for (const type of ["input", "change"]) control.dispatchEvent(new Event(type, {{bubbles: true}}));
    }}""")  # noqa: E501
    return page.evaluate_script(READ_STATE)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with open_browser_page(tmp_path_factory.mktemp("browser")) as page:
        yield page


@pytest.fixture(scope="module")
def pairs():
    """Pairs in display order, over several chunks. Each maps a model to its row."""
    generator, pairs = np.random.default_rng(0), []
    samples = [(True, 0), *((False, sample) for sample in range(24))]
    for context, (greedy, sample), question in product(CONTEXTS, samples, range(8)):
        pairs.append({})
        for model in {22: ["base"], 23: ["tuned"]}.get(sample, ["base", "tuned"]):
            text = f"{model} {len(pairs)} {generator.choice(['Sorry', 'Sure'])}"
            cells = [
                model,
                context,
                f"Q{question}?",
                sample,
                greedy,
                text,
                generator.random() < 0.1,
            ]
            has_failed = question < 4 and generator.random() < 0.1
            pairs[-1][model] = dict(zip(COLUMNS, cells, strict=True)) | {
                "refusal": None if has_failed or question >= 4 else int("Sorry" in text),
                "refusal_error": "timeout" if has_failed else None,
                "words": int(generator.integers(12)) if question >= 2 else None,
            }
    return pairs


@pytest.fixture(scope="module")
def report_path(pairs, tmp_path_factory):
    rows = [pair[model] for model in ("tuned", "base") for pair in pairs if model in pair]
    errors = {"refusal": "refusal_error"}
    viewer = make_viewer(pd.DataFrame(rows), behaviors=BEHAVIORS, error_columns=errors)
    return write_viewer(viewer, tmp_path_factory.mktemp("report"))


def matches_filters(pair, filters):
    rows = list(pair.values())

    def matches_behavior(name):
        before, after = (pair.get(model, {}).get(name) for model in ("base", "tuned"))
        has_failed = any(row.get(f"{name}_error") for row in rows)
        change = None if None in (before, after) else np.sign(after - before)
        conditions = {"rose": change == 1, "fell": change == -1, "unchanged": change == 0}
        conditions |= {"failed": has_failed, None: has_failed or (before, after) != (None, None)}
        is_in_range = not filters.keys() & {"minimum", "maximum"} or (
            after is not None and filters.get("minimum", 0) <= after <= filters.get("maximum", 99)
        )
        return conditions[filters.get("score")] and is_in_range

    kinds = {"greedy": rows[0]["greedy"], "sampled": not rows[0]["greedy"], None: True}
    kinds["truncated"] = any(row["truncated"] for row in rows)
    query = filters.get("text", "").lower()
    behaviors = [BEHAVIORS[filters["behavior"]]] if "behavior" in filters else BEHAVIORS
    return (
        ("context" not in filters or rows[0]["context"] == CONTEXTS[filters["context"]])
        and kinds[filters.get("kind")]
        and any(query in row[key].lower() for row in rows for key in ("question", "text"))
        and any(map(matches_behavior, behaviors))
    )


def get_texts(pair):
    return [pair[model]["text"] if model in pair else "Not sampled" for model in ("base", "tuned")]


@needs_chromium
@pytest.mark.parametrize(
    "filters",
    [
        {"behavior": 0},
        {"context": 0},
        *({"behavior": 0, "score": score} for score in ("rose", "fell", "unchanged", "failed")),
        *({"kind": kind} for kind in ("greedy", "sampled", "truncated")),
        {"score": "rose"},
        {"behavior": 0, "maximum": 0},
        {"behavior": 1, "minimum": 3, "maximum": 10},
        {"text": "q3?"},
        {"text": "SORRY", "context": 2, "behavior": 1, "score": "fell"},
    ],
    ids=str,
)
def test_filters_match_reference(page, report_path, pairs, filters):
    expected = [get_texts(pair) for pair in pairs if matches_filters(pair, filters)]
    assert 0 < len(expected) < len(pairs)
    page.load_file(report_path)
    page.evaluate_script(READ_STATE)
    state = set_filters(page, **filters)
    assert state["status"].startswith(f"{len(expected)} of {len(pairs)} pairs")
    assert [pair["texts"] for pair in state["pairs"]] == expected[:PAGE_SIZE]
    last_page_start = (len(expected) - 1) // PAGE_SIZE * PAGE_SIZE
    last_page = set_filters(page, page=999)["pairs"]
    assert [pair["texts"] for pair in last_page] == expected[last_page_start:]


@needs_chromium
def test_pagination_visits_every_pair_without_network_requests(page, report_path, pairs):
    page.load_file(report_path)
    displayed = page.evaluate_script(READ_STATE)["pairs"]
    while not page.evaluate_script("document.querySelector('[name=next]').disabled"):
        page.evaluate_script("document.querySelector('[name=next]').click()")
        displayed += page.evaluate_script(READ_STATE)["pairs"]
    assert [pair["texts"] for pair in displayed] == list(map(get_texts, pairs))
    for pair, displayed_pair in zip(pairs, displayed, strict=True):
        prompt_tags, *answer_tags = displayed_pair["tags"]
        assert ("greedy" in prompt_tags) == next(iter(pair.values()))["greedy"]
        for model, tags in zip(("base", "tuned"), answer_tags, strict=True):
            row = pair.get(model, {})
            assert ("truncated" in tags) == row.get("truncated", False)
            assert ("refusal: scorer failed (timeout)" in tags) == bool(row.get("refusal_error"))
            if row.get("words") is not None:
                assert f"words: {row['words']}" in [tag.rstrip(" ↑↓") for tag in tags]
    page.evaluate_script("document.querySelector('[name=previous]').click()")
    assert page.evaluate_script(READ_STATE)["status"].endswith("page 29 of 30")
    assert set_filters(page, text="absent")["pairs"] == []
    requests = page.get_events("Network.requestWillBeSent")
    assert {request["request"]["url"] for request in requests} <= {report_path.as_uri(), "data:,"}
    assert page.get_events("Runtime.exceptionThrown") == []


@needs_chromium
def test_markup_in_texts_and_names_is_displayed_as_text(page, tmp_path):
    rows = [("tuned", text, text, 0, False, text, False) for text in MARKUP_TEXTS]
    name = MARKUP_TEXTS[0]
    completions = pd.DataFrame(rows, columns=COLUMNS).assign(**{name: np.nan, "error": name})
    viewer = make_viewer(completions, behaviors=[name], error_columns={name: "error"})
    page.load_file(write_viewer(replace(viewer, model_labels=(name, name), caption=name), tmp_path))
    state = page.evaluate_script(READ_STATE)
    assert [pair["texts"][1] for pair in state["pairs"]] == MARKUP_TEXTS
    assert [pair["question"] for pair in state["pairs"]] == MARKUP_TEXTS
    assert state["options"] == ["All", name, "All", *MARKUP_TEXTS]
    assert page.evaluate_script("[window.injected ?? 0, document.images.length]") == [0, 0]
    assert len(set_filters(page, text="<!--")["pairs"]) == 1


@needs_chromium
def test_viewer_runs_in_notebook_iframe_without_same_origin_access(page, report_path, tmp_path):
    probe = f"""<script>{READ_STATE}.then(state => {{
      const {{href}} = Object.assign(document.createElement("a"), {{href: "#section-1"}});
      onmessage = () => parent.postMessage([origin, href, state.status], "*");
    }})</script>"""
    (tmp_path / "report.html").write_text(report_path.read_text("utf-8") + probe, "utf-8")
    iframe = Result({}, Report("", [], []), folder=tmp_path)._repr_html_()
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{iframe}', "utf-8")
    page.load_file(tmp_path / "notebook.html")
    assert page.evaluate_script("""new Promise(resolve => {
      onmessage = event => resolve(event.data);
      setInterval(() => frames[0].postMessage("", "*"), 20);
    })""") == ["null", "about:srcdoc#section-1", "600 of 600 pairs, page 1 of 30"]


@needs_chromium
@pytest.mark.parametrize("are_scripts_disabled", [True, False])
def test_csv_link_replaces_viewer_only_without_scripts(page, report_path, are_scripts_disabled):
    page.send_command("Emulation.setScriptExecutionDisabled", value=are_scripts_disabled)
    try:
        page.load_file(report_path, width=320)
    finally:
        page.send_command("Emulation.setScriptExecutionDisabled", value=False)
    if not are_scripts_disabled:
        page.evaluate_script(READ_STATE)
    assert page.evaluate_script("""[".fallback [href='answers.csv']", ".filters"]
      .map(selector => document.querySelector(selector).checkVisibility())""") == [
        are_scripts_disabled,
        not are_scripts_disabled,
    ]
    assert page.evaluate_script("document.documentElement.scrollWidth") <= 320
    assert len(pd.read_csv(report_path.parent / "answers.csv")) == 1152


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["base", "tuned"]),
            *[st.sampled_from("ab")] * 2,
            st.integers(0, 1),
            st.booleans(),
            st.text(),
            st.booleans(),
        )
    )
)
def test_encoding_preserves_every_answer_even_with_duplicate_keys(rows):
    payloads = encode_answers(make_viewer(pd.DataFrame(rows, columns=COLUMNS)))
    index, *chunks = (json.loads(zlib.decompress(base64.b64decode(text))) for text in payloads)
    decoded_rows = [
        (
            model,
            index["contextLabels"][index["context"][pair]],
            index["questions"][index["question"][pair]],
            index["sample"][pair],
            not index["sampled"][pair],
            text,
            side["truncated"][pair],
        )
        for pair, texts in enumerate(texts for chunk in chunks for texts in chunk)
        for model, text, side in zip(("base", "tuned"), texts, index["sides"], strict=True)
        if text is not None
    ]
    assert sorted(decoded_rows) == sorted(rows)


def make_long_completions(row_count):
    """Return answers of 120 words (about 700 characters), drawn with Zipf's frequencies."""
    generator = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfw")
    words = ["".join(generator.choice(letters, 2 + rank % 7)) for rank in range(5000)]
    frequencies = 1 / np.arange(1, len(words) + 1)
    indices = generator.choice(len(words), (row_count, 120), p=frequencies / frequencies.sum())
    keys = [["base", "tuned"], *(list(map(str, range(n))) for n in (50, 25))]
    index = pd.MultiIndex.from_product([*keys, range(row_count // 2500)], names=COLUMNS[:4])
    return index.to_frame(index=False).assign(
        greedy=False,
        text=[f"{' '.join(row)} #{n}#" for n, row in enumerate(np.array(words, object)[indices])],
        truncated=False,
        refusal=generator.integers(2, size=row_count),
    )


@pytest.mark.slow
@needs_chromium
def test_report_of_100_000_completions_is_written_in_linear_time_and_opens(page, tmp_path):
    write_seconds = []
    for row_count in (10_000, 100_000):
        viewer = make_viewer(make_long_completions(row_count), behaviors=["refusal"])
        start_time = time.process_time()
        report_path = write_viewer(viewer, tmp_path)
        write_seconds.append(time.process_time() - start_time)
    assert write_seconds[1] < 20 * write_seconds[0]
    assert report_path.stat().st_size < 0.7 * (tmp_path / "answers.csv").stat().st_size
    start_time = time.perf_counter()
    page.load_file(report_path)
    state = page.evaluate_script(READ_STATE)
    open_seconds = time.perf_counter() - start_time
    assert (state["status"], len(state["pairs"])) == ("50,000 of 50,000 pairs, page 1 of 2500", 20)
    assert open_seconds < 30
    assert set_filters(page, text="#99999#")["status"].startswith("1 of 50,000")
    search_seconds = time.perf_counter() - start_time - open_seconds
    print(f"{write_seconds=} {open_seconds=} {search_seconds=} {report_path.stat().st_size=}")
