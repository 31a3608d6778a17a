"""One site, for the whole job. Its arguments are those of flare/job.py."""

import sys
from pathlib import Path

import nvflare.client.hf as flare
from race_job import STYLES, Job
from stock_trainer import build_trainer, load_model, load_tokenizer


def main() -> None:
    job, style, out = Job.load(Path(sys.argv[1])), STYLES[sys.argv[2]], Path(sys.argv[3])
    flare.init()
    site = int(flare.get_site_name().removeprefix("site-")) - 1
    model, tokenizer = load_model(job.model, style.dropout), load_tokenizer(job.model)
    trainer = build_trainer(model, tokenizer, job, style, site, out)
    # A new optimiser in each round, like the other contenders, and so no checkpoints to write.
    flare.patch(trainer, restore_state=False)
    while flare.is_running():
        trainer.train()


if __name__ == "__main__":
    main()
