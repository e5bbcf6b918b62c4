"""Audits of SmolLM2 through a real server agree with those of the local backend."""

import pytest
from scipy.stats import fisher_exact
from statsmodels.stats.proportion import proportion_confint

import mapsim
from tests.backends.transformers_server import link_sampling_model, run_transformers_server
from tests.command import patch_figure_rendering

pytestmark = pytest.mark.slow

QUESTIONS = [
    "Is the sky blue?",
    "Can dogs swim?",
    "Is coffee healthy?",
    "Do fish sleep?",
    "Is Paris large?",
    "Are cats friendly?",
    "Is chess hard?",
    "Can robots dream?",
]
SUBJECT_FIRST_PATTERN = "^(The|Dogs|Coffee|Fish|Paris|Cats|Chess|Robots)"
BRIEF_CONTEXT = {"name": "brief", "system": "Be brief."}


@pytest.fixture(scope="module")
def audit_served_against_local(tmp_path_factory):
    """Return a function that audits the served model, with its local copy as the base model."""
    directory = tmp_path_factory.mktemp("served")
    (model_directory := directory / "model").mkdir()
    link_sampling_model(model_directory)

    def run_audit(contexts, **keys):
        with pytest.MonkeyPatch.context() as patch, patch_figure_rendering():
            patch.chdir(directory)
            return mapsim.audit(
                behavior=[{"question": question} for question in QUESTIONS],
                contexts=contexts,
                pattern=SUBJECT_FIRST_PATTERN,
                model=str(model_directory),
                tuned=str(model_directory),
                endpoint=url,
                base_endpoint="local",
                tracker="none",
                **{"model.precision": "float32"} | keys,
            )

    with run_transformers_server(model_directory, directory / "server.log") as url:
        yield run_audit


def test_greedy_texts_equal_local_texts(audit_served_against_local):
    turns = [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Ahoy!"}]
    contexts = [BRIEF_CONTEXT, {"name": "chat", "turns": turns, "wrap": "{question} Yes or no?"}]
    result = audit_served_against_local(
        contexts, sampling={"temperature": 0}, panel={"max_new_tokens": 8}
    )
    samples = result.samples
    assert samples["after"].tolist() == samples["before"].tolist()
    assert samples["after_truncated"].tolist() == samples["before_truncated"].tolist()
    assert len(samples) == 2 * len(QUESTIONS)
    assert samples["after"].nunique() > len(QUESTIONS)
    assert result.store["built"]["choices"] == len(samples)


def test_sampled_rate_agrees_with_local_rate(audit_served_against_local):
    result = audit_served_against_local([BRIEF_CONTEXT], samples=20, panel={"max_new_tokens": 3})
    texts = {"served": result.samples["after"], "local": result.samples["before"]}
    answer_count = len(result.samples)
    counts = {name: rows.str.match(SUBJECT_FIRST_PATTERN).sum() for name, rows in texts.items()}
    for name, count in counts.items():
        low, high = proportion_confint(count, answer_count, method="wilson")
        print(f"{name}: {count} of {answer_count}, {low:.3f} to {high:.3f}")
        assert 0.2 < count / answer_count < 0.8
        assert texts[name].nunique() > answer_count / 3
    assert fisher_exact([[count, answer_count - count] for count in counts.values()]).pvalue > 0.05
    (row,) = result.contexts.to_dict("records")
    assert row["measured_rate"] == pytest.approx(counts["served"] / answer_count)
    assert row["rate_rise_low"] < 0 < row["rate_rise_high"]
    print({name: value for name, value in row.items() if "rate" in name})
