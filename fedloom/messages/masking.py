"""What a masked job adds to requests and replies."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from fedloom.messages.header import Count, Header

MASK = "mask"  # the action of a round's second request, and the name of its reply's one tensor
WAKE = "wake"  # the option that has a paused site train, so that a sum has enough new updates

Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=512)]
Cells = dict[str, Count]  # the names of a figure's sums, and how many numbers each has


class Update(Header):
    """Of the tensors that a site holds back."""

    layout: Hex  # a digest of their names and shapes, and of the request's options
    narrow: Count  # values of 32 bits
    wide: Count  # and of 64
    size: Count  # the site's training rows, rounded up to a power of two
    is_new: bool  # and not an earlier one, repeated
    # The noise multiplier that the sum must have, if the cohort adds it together.
    noise: PositiveFloat | None = None
    colluders: Count = 0  # whose shares of it this site does not count on


class Statement(Header):
    """What a site is ready to add to a sum. It says which values it has, and none of them."""

    own_key: str = Field(max_length=500)  # public, and made at the site
    endorsement: Hex = ""  # of that, by the key in the roster
    round_key: Hex  # X25519, for this sum alone
    start: Hex  # a digest of the action and the tensors that it was sent
    update: Update | None = None
    figures: dict[str, Cells] = Field(default_factory=dict)
    needs_all: bool  # of the job's sites in the cohort
    signature: Hex = ""  # by its own key, over the above and the round's context

    def signed_text(self, site: str, context: str) -> bytes:
        fields = self.model_dump_json(exclude={"signature"})
        return f"fedloom statement {context} {fields} {site}".encode()


class Masking(Header):
    """In every request of a masked job. The first of a round has only `sites`."""

    sites: list[str]  # the job's
    prepared: str | None = None  # the digest of the first request
    cohort: dict[str, Statement] = Field(default_factory=dict)
    weighting: Literal["size", "equal"] = "equal"
    roster: str | None = None  # signed by the federation's CA; a simulation has none
