import pytest

from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.inputs import partition_graphs
from mapsim.deposon.audit.run import run_audit
from mapsim.deposon.field.settings import FieldOptions, FieldRules


@pytest.fixture(scope="session")
def published_audit():
    """The audit of the built-in corpus under `inference=published`."""
    return run_audit(AuditData(partition_graphs(None), FieldOptions(), FieldRules.as_published()))
