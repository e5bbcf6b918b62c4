import json

import numpy as np
import pytest

from mapsim.leakage.battery.family import family_wise
from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import Inference
from tests.leakage.battery.tables import DRAWS, make_settings, make_table


def test_family_band_uses_maximum_correlation_per_draw():
    table = make_table()
    jobs = [
        (table, make_settings()),
        (table, make_settings(layer=14)),
        (table[table.source != "c000"], make_settings(predictor="js", outcome="margin")),
    ]
    results = [run_battery(*job) for job in jobs]
    largest = np.abs([result.null.draws for result in results]).max(axis=0)
    sweep = family_wise(jobs)
    assert sweep.note is None
    assert sweep.band == pytest.approx([np.quantile(largest, 0.975)] * 3)
    for result, p in zip(results, sweep.p, strict=True):
        assert p == ((largest >= abs(result.raw.rho)).sum() + 1) / (DRAWS + 1)
        assert p >= result.null.p


def test_duplicate_job_does_not_widen_band():
    job = make_table(), make_settings(layer=14)
    sweep, null = family_wise([job, job]), run_battery(*job).null
    assert (sweep.band, sweep.p) == ((null.band,) * 2, (null.p,) * 2)


def test_incompatible_jobs_form_separate_families():
    table = make_table()
    sweep = family_wise(
        [
            (table, make_settings()),
            (make_table(6, 7), make_settings()),
            (table, make_settings(Inference.published())),
            (table, make_settings(statistic="kendall")),
            (table, make_settings(layer=14)),
        ]
    )
    assert [family.jobs for family in sweep.families] == [(0, 4), (1,), (2,), (3,)]
    assert "4 families" in sweep.note


def test_undefined_job_does_not_affect_others():
    table = make_table().assign(flat=1.0)
    sweep = family_wise([(table, make_settings(predictor="flat")), (table, make_settings())])
    content = json.loads(json.dumps(sweep.to_dict(), allow_nan=False))
    assert content["p"] == [None, run_battery(table, make_settings()).null.p]
    assert family_wise([]).families == ()
