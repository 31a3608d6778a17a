"""What a machine's owner says about its processors, in site.toml and coordinator.toml."""

import re
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from fedloom.recipe.values import Section

Precision = Literal["auto", "float32", "bfloat16"]

_ONE_DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")


def _as_devices(value: Any) -> str | list[str]:
    names = value if isinstance(value, list) and value else [value]
    for name in names:
        if not isinstance(name, str) or not _ONE_DEVICE.fullmatch(name):
            raise ValueError(
                f'{name!r} is not "cpu", "auto", "cuda" or a numbered GPU such as "cuda:1".'
            )
    is_numbered = all(":" in name for name in names) and len(set(names)) == len(names)
    if len(names) > 1 and not is_numbered and set(names) != {"cpu"}:
        raise ValueError('a list names each GPU once and by number, as in ["cuda:0", "cuda:1"].')
    return names if len(names) > 1 else str(names[0])


class Hardware(Section):
    device: Annotated[str | list[str], PlainValidator(_as_devices)] = "auto"
    precision: Precision = "auto"
    four_bit: bool = False
    gradient_checkpointing: bool | None = None  # absent: if the longest row needs it

    @property
    def devices(self) -> list[str]:
        return [self.device] if isinstance(self.device, str) else self.device
