"""What travels: a request down to a site and its reply back up, each a header and tensors."""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from fedloom import __version__
from fedloom.messages.header import Count, Header
from fedloom.messages.masking import Masking, Statement
from fedloom.recipe import Role, SiteRecipe
from fedloom.recipe.values import Name
from fedloom.recipe.wire_form import digested_text
from fedloom.tensors import Tensors, TensorView, packed_digest, to_bytes

DISK_FULL = "it is full"  # the detail of `Failure.STORAGE`, if waiting can help

Options = dict[str, bool | int | float | str]
# Of a stage that has a schedule of its own. As options, they are the same for a masked cohort.
FIRST_ROUND, LAST_ROUND = "schedule/first", "schedule/last"


class ModelDigests(Header):
    """Of the files' contents, so that a copy in a folder equals the hub's."""

    weights: str
    tokenizer: str


class Instructions(Header):
    version: str = __version__
    job: Name  # it names a folder at the site
    site: str = Field(max_length=200)
    stage: str = Field(max_length=200)
    round: int = Field(ge=0, le=10**9)
    action: str = Field(max_length=200)
    options: Options = Field(default_factory=dict)
    recipe: SiteRecipe
    model: ModelDigests | None = None  # the coordinator's copy; simulated sites share it
    # The digest of this site's last request whose reply the coordinator used. The site starts
    # from the state which that request left, so a late or rejected reply leaves no trace.
    basis: str | None = None
    # The rounds for which the site is chosen, if not all. Its budget is divided among them.
    turns: int | None = Field(default=None, ge=1, le=10**9)
    masking: Masking | None = None
    test_only: bool = False  # the site is scored, and none of its rows is trained on
    eight_bit: bool = False  # for the changes to weights that came rounded


@dataclass(frozen=True)
class Request:
    instructions: Instructions
    tensors: Tensors = field(default_factory=dict)
    # Of the packed tensors, where it is known, which saves packing and hashing them again.
    tensors_digest: str | None = field(default=None, compare=False)

    @cached_property
    def digest(self) -> str:
        """The request's identity, which survives a resume with more rounds or a patch release."""
        header = digested_text(self.instructions)
        tensors = self.tensors_digest or packed_digest(
            to_bytes(self.tensors) if self.tensors else b""
        )
        return hashlib.sha256((header + tensors).encode()).hexdigest()


class Failure(StrEnum):
    """All that a site says about an error, since an exception's text may quote a record."""

    BAD_REQUEST = "it could not understand the request"
    VERSION = "it runs another version of Fedloom"
    POLICY = "its policy does not allow the request"
    AWAITS_APPROVAL = "its owner has not yet answered `fedloom approve`"
    REJECTED = "its owner has rejected the job"
    OTHER_NAME = "its site file gives another name than the one its key is registered under"
    METHOD_REFUSED = "its policy does not allow the method"
    MODEL_REFUSED = "its policy does not allow the model"
    REPLY_TOO_LARGE = "its policy does not allow a reply of that size"
    TOO_MANY_ROUNDS = "method.rounds is above its allow.max_rounds"
    TOO_MANY_STEPS = "a round has more steps than its allow.max_steps"
    BATCH_TOO_LARGE = "train.batch_size is above its allow.max_batch_size"
    RANK_TOO_HIGH = "lora.rank is above its allow.max_rank"
    IMAGE_TOO_LARGE = "task.image_size is above its allow.max_image_size"
    TOO_LONG = "task.max_tokens, or another length in tokens, is above its allow.max_tokens"
    TOO_FEW_ROWS = (
        "its reply would rest on fewer units than its allow.min_rows, which is 10 by default. "
        "Raise train.batch_size, data.max_train_rows, eval.max_rows or eval.test_rows"
    )
    NO_DATA_SET = "it offers no data set of the name in data.name"
    DATA_CHANGED = "its rows have changed since the job began"
    OTHER_MODEL = "its copy of the model differs from the coordinator's"
    OTHER_TOKENIZER = "its copy of the tokenizer differs from the coordinator's"
    OTHER_EMBEDDER = "its copy of synthesis.embedder differs from the coordinator's"
    TASK_REFUSED = "its policy does not allow the task"
    SCORE_REFUSED = "its allow.scores does not include a score in eval.metrics"
    COLUMN_REFUSED = "its data set's label_columns do not include all of task.label_columns"
    TABLE_REFUSED = "its data set's table_columns do not include all of task.features and outcome"
    OWN_SUMS_REFUSED = (
        "task.site_intercepts shows each site's own sums, so it needs allow.share_scores"
    )
    SMALL_CELLS = (
        "its sums are not masked, and some value or coefficient would rest on fewer units than its "
        "allow.min_rows. Merge rare values, or use fewer features"
    )
    SUBGROUP_REFUSED = "its data set's subgroups do not include eval.subgroup"
    WEAK_SITE = "it has declared itself weak, and trains no model"
    PRIVACY_REQUIRED = (
        "its policy requires differential privacy, and the recipe has no privacy table"
    )
    OVER_CAP = "the job would take its data set past its privacy cap"
    LEDGER_LOST = (
        "its privacy ledger was deleted or restored from an older copy. Its owner can go on with "
        "`fedloom ledger KIT --recover`"
    )
    JOB_BUDGET = "the request goes beyond the job's own privacy.epsilon"
    OTHER_UNIT = "its policy or its ledger has another privacy unit than privacy.unit"
    PLAIN_REFUSED = "it sends nothing without either masks or [privacy]"
    SMALL_COHORT = "the job has fewer sites than its allow.min_cohort"
    OTHER_COHORT = (
        "its data set has been summed with other sites or keys, without privacy. Its owner can "
        "allow the change with `fedloom roster KIT --new-cohort`"
    )
    BAD_ROSTER = (
        "the roster has expired, is older than one that it has seen, or is not signed by its CA. "
        "Run `fedloom provision --renew`, and copy the coordinator's kit to it"
    )
    OTHER_ROSTER = "the roster's fingerprint is not the one in its site file"
    BAD_COHORT = "the cohort that it was shown does not pass its checks"
    SECOND_COHORT = "it has already masked this round for another cohort"
    OUT_OF_RANGE = "a value is too large to be summed; lower train.learning_rate"
    SHARED_NOISE_REFUSED = "its data set's privacy terms do not allow shared_noise"
    SELF_TEST = "the model failed its test of per-example gradients"
    NOT_INSTALLED = "it lacks an extra that the job needs; its site.log has the pip command"
    INPUT = "it could not use its model or data"
    STATE_LOST = "its store no longer holds this job's state"
    STORAGE = "it could not use its disk"
    MEMORY = "it ran out of memory"
    HELPER_LOST = "the process on one of its GPUs died or stopped answering"
    DIVERGED = "its loss is no longer finite; start a new job with a lower train.learning_rate"
    INTERNAL = "it raised an error"


class Scores(Header):
    """Of `rows` test rows."""

    rows: Count
    means: dict[str, float]
    errors: dict[str, NonNegativeFloat] | None = None  # standard errors, of exact means only
    # Of the noise in each mean. If there is any, `rows` is a noisy count of privacy units.
    deviations: dict[str, float] | None = None
    # The cells of each ratio and histogram. Its figure is in `means` too, if it has one here.
    # A classifier's table of counts is among them, and unless it is noised, without its zeros.
    sums: dict[str, list[float]] | None = None


class Spend(Header):
    """What a private job has cost a site so far. None of it depends on a row."""

    epsilon: NonNegativeFloat | None = None  # of all jobs; None if one of them was not private
    job_epsilon: NonNegativeFloat
    delta: float
    epsilon_cap: float | None = None
    unit: str | None = None
    public_splits: list[str]
    noise_multiplier: float  # of training or, at a weak site, of the vote
    sample_rate: float
    # Once noise has been shared: the job's epsilon if this many sites added their shares.
    joint_epsilon: NonNegativeFloat | None = None
    honest: Count | None = None


class SplitCount(Header):
    rows: Count
    truncated: Count


class TableFacts(Header):
    floor: int = Field(ge=1, le=2**53)  # the site's allow.min_rows
    # The columns in which it stands out from the other sites.
    differs: dict[str, Literal["scale", "coding", "missing", "unlisted"]] | None = None
    # Its own description, if it shows one: by column, the counts and then the other figures.
    rows: Count | None = None
    own: dict[str, list[float | None]] | None = None


class Report(Header):
    """Every value besides tensors that can leave a site."""

    state: Literal["done", "paused", "abstained", "failed"] = "done"
    failure: str | None = None  # the name of a `Failure`
    detail: str | None = None  # an error's text in simulation; else a version, or DISK_FULL

    train_rows: Count | None = None
    steps: Count | None = None
    tokens: Count | None = None
    train_seconds: NonNegativeFloat | None = None
    train_loss: float | None = None

    validation_loss: float | None = None
    validation_score: float | None = None  # eval.keep_best
    best_round: NonNegativeInt | None = None

    role: Role | None = None
    kept: bool | None = None  # whether the site keeps the level that it has just judged
    models: Count | None = None  # that its predictor is made of

    splits: dict[str, SplitCount] | None = None
    scores: Scores | None = None
    languages: dict[str, Scores] | None = None
    subgroups: dict[str, Scores] | None = None  # by the value of eval.subgroup

    table: TableFacts | None = None

    privacy: Spend | None = None
    statement: Statement | None = None  # in place of the tensors and figures, in a masked job


@dataclass(frozen=True)
class Reply:
    report: Report
    tensors: TensorView = field(default_factory=dict)
