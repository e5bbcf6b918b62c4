"""stage=fetch: download the models in advance, for nodes without network access."""

from dataclasses import replace

from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.settings import LOCAL_ENDPOINT
from mapsim.finetune.tuned_model import find_adapter, is_adapter
from mapsim.lm.loading.checkpoint import download_checkpoint, resolve_checkpoint
from mapsim.report.content import Report
from mapsim.report.result import Result
from mapsim.runners.config.settings import FetchStage
from mapsim.store import Store


def run(settings: FetchStage, store: Store) -> Result:
    directories, model, adapter_bases = {}, settings.model, []
    is_base_served = (settings.base_endpoint or settings.endpoint) not in (None, LOCAL_ENDPOINT)
    local_baseline = None if is_base_served else settings.baseline
    adapter_names = {"adapter": settings.adapter}
    if local_baseline and is_adapter(local_baseline):
        adapter_names["baseline"], local_baseline = local_baseline, None
    for key, name in adapter_names.items():
        if name:
            adapter, base = find_adapter(name, store, key)
            directories[name] = str(adapter.directory)
            adapter_bases.append(base)
    if "auto" in (model.name, model.revision):  # The defaults of the fine-tune stages.
        model = BaseModel(**vars(model)).resolve_defaults(next(filter(None, adapter_bases), None))
    uses_base_model = adapter_bases or not (is_base_served or settings.baseline)
    local_judge = None if "://" in (settings.judge or "") else settings.judge
    local_tuned = None if settings.endpoint else settings.tuned
    secondary_names = filter(None, (settings.rewriter, local_tuned, local_baseline, local_judge))
    # Secondary models use revision `main`, even if they have the main model's name.
    for source in [
        *(replace(model, name=name, revision="main") for name in secondary_names),
        *([model] if uses_base_model else []),
    ]:
        directories[source.name] = str(download_checkpoint(resolve_checkpoint(source, store)))
    summary = [f"{name} is in {directory}." for name, directory in directories.items()]
    summary = summary or ["Every model is served, so there is nothing to download."]
    hint = "Jobs without a network need the same HF_HOME, and HF_HUB_OFFLINE=1."
    return Result({"folders": directories}, Report("Fetched models", [*summary, hint], []))
