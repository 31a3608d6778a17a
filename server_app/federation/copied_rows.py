"""Lets a job of the first release finish on its own copies, if its source now gives other rows."""

from pathlib import Path

from fedloom.privacy.terms import simulated_terms
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.storage.files import folder_name
from fedloom.storage.site_folder import SPLITS
from server_app.outputs.folder import OutputFolder
from server_app.rounds.resume import Identity
from tasks.data.splitting.federated import FederatedData
from tasks.data.splitting.site_rows import read_copies
from tasks.data.splitting.splits import Numbers, SplitRows
from tasks.registry import columns_of


def deal_as_copied(recipe: Recipe, saved: Identity, root: Path, out: Path) -> FederatedData | None:
    """None if the copies are gone."""
    folders = {
        site: root / folder_name(site) / "jobs" / saved.name / "rows" for site in saved.sites
    }
    if not all(folder.is_dir() for folder in folders.values()):
        return None
    sites: dict[str, Numbers] = {site: {split: [] for split in SPLITS} for site in folders}
    copies, count = [], 0
    for site, folder in folders.items():
        for split in SPLITS:
            if (path := folder / f"{split}.parquet").exists():
                size = len(read_copies([path]))
                sites[site][split] += range(count, count + size)
                copies.append(path)
                count += size
    divided = SplitRows(read_copies(copies), {}, {}, [], [])
    labels = load_recipe(OutputFolder(out).recipe).task.label_set  # its outputs are in this order
    columns, terms = columns_of(recipe), simulated_terms(recipe)
    return FederatedData(
        divided, columns, terms, [True] * count, False, labels, [], sites, copies=copies
    )
