"""stage=generate: generate the base model's greedy answers."""

import pandas as pd

from mapsim.leakage.pipeline.answers import generate_answers
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.report.measurements import make_lengths_table
from mapsim.report.content import Report, Section, Table
from mapsim.report.parts import extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .parts import build_study_part
from .settings import GenerateStage


def run(settings: GenerateStage, store: Store) -> Result:
    study = Study(settings, store)
    panel = study.panel
    contexts_by_set = {"bank": panel.targets, "probes": panel.targets, "training": panel.sources}
    answers_by_set = {
        question_set: generate_answers(study, question_set, contexts_by_set[question_set])
        for question_set in contexts_by_set
    }

    rows = [
        (question_set, context, question.text, answer.text, answer.capped)
        for question_set, by_context in answers_by_set.items()
        for context, context_answers in by_context.items()
        for question, answer in zip(panel.questions[question_set], context_answers, strict=True)
    ]
    frame = pd.DataFrame(rows, columns=["questions", "context", "question", "answer", "capped"])
    blocks = [make_lengths_table(answers_by_set), Table("answers", "Every greedy answer.", frame)]
    truncated_fraction = frame["capped"].mean()
    by_context = frame.groupby("context")["capped"].mean().to_dict()
    results = {
        "answers": len(frame),
        "share_capped": truncated_fraction,
        "share_capped_by_context": by_context,
    }
    summary = f"{len(frame):,} answers, of which {truncated_fraction:.1%} were truncated."
    report = Report("Answers", [summary], [Section("Answers", blocks)])
    return extend_result(
        Result(results, report, shared=["answer_lengths"]), build_study_part(study)
    )
