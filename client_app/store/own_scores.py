"""A site's own test scores in each job, which under masks nobody else has. No torch."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.scores.job import definitions, scores_of
from fedloom.storage.files import write_atomically
from fedloom.storage.site_folder import SiteFolder

if TYPE_CHECKING:
    from fedloom.messages import Instructions, Report


def keep_scores(folder: SiteFolder, asked: "Instructions", report: "Report") -> None:
    path = folder.scores(asked.job)
    kept: dict[str, Any] = read_scores(path) if path.exists() else {"format": 1, "records": {}}
    record = {"stage": asked.stage, "round": asked.round, "site": asked.site}
    kept["records"][asked.stage] = record | report.model_dump(exclude_none=True)
    kept |= {"recipe": asked.recipe.model_dump(mode="json")}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(kept | definitions(scores_of(asked.recipe).listed)))


def read_scores(path: Path) -> dict[str, Any]:
    kept: dict[str, Any] = json.loads(path.read_bytes())
    return kept
