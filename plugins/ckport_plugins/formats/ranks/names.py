"""Which files belong together: those whose names, or whose directories' names, differ only in a rank."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

from ckport import Damaged, Location, argument
from ckport.text import some

#: One number, or one for each kind of parallelism, as in tp_rank_00_pp_rank_01.
Rank = tuple[int, ...]

# Megatron appends the stage of the pipeline and the rank among experts, as in mp_rank_00_001.
_FIELD = re.compile(
    r"(?<![a-z])(rank|consolidated|shard|part|partition)[._=-]?"
    r"(?P<numbers>(?<=mp_rank_)\d{2}(?:_\d{3}){1,2}(?!\d)|\d{1,9}(?!\d))",
    re.IGNORECASE | re.ASCII,
)
_COUNT = re.compile(r"(?:world_?size[_=-]?|\*-of-)(\d{1,9})", re.IGNORECASE | re.ASCII)
_TORCH_SUFFIX = re.compile(r"\.(pt|pth|bin|ckpt|tar)(\W\w*\*)?$")
_MOST_NAMED = 5


@dataclass(frozen=True)
class RankSet:
    directory: Location
    pattern: str  # the files' name from `directory`, with a star for each number
    names: dict[Rank, str]  # in the order of the ranks

    @property
    def files(self) -> dict[Rank, Location]:
        return {rank: self.directory / name for rank, name in self.names.items()}

    @property
    def count(self) -> int | None:
        """The number of ranks, if the names give it."""
        stated = _COUNT.search(self.pattern)
        return int(stated[1]) if stated and self.pattern.count("*") == 1 else None

    @property
    def first(self) -> int:
        """The number that the files start at. Ranks count from 0, but shards may count from 1."""
        numbers = [rank[0] for rank in self.names]
        may_count_from_one = self.count in numbers or not re.search("rank|consolidated", self.pattern, re.IGNORECASE)
        return 1 if may_count_from_one and 0 not in numbers else 0

    @property
    def is_named_as_ranks(self) -> bool:
        """False for the likes of shard_0 and lora_rank_8, whose content must tell."""
        has_first = not any(next(iter(self.names)))
        if self.pattern.startswith("consolidated.*"):  # by itself, Meta's first file is the whole model
            return len(self.names) > 1 or not has_first or self.count is not None
        is_counted = self.count is not None or "mp_rank_*" in self.pattern or (has_first and len(self.names) > 1)
        return is_counted and re.search(r"rank[._=-]?\*", self.pattern, re.IGNORECASE) is not None

    def name_of(self, rank: Rank) -> str:
        """The name that a rank's file has or would have."""
        name = self.pattern
        for number, digits in zip(rank, _numbers(next(iter(self.names.values()))), strict=False):
            name = name.replace("*", str(number).zfill(len(digits)), 1)
        return name

    def missing(self, count: int | None = None) -> str | None:
        """A clause that names the files which are not there. `count` is how many the first number runs over."""
        first, count = self.first, count or self.count
        axes = [range(first, max(numbers) + 1) for numbers in zip(*self.names, strict=True)]
        if count is not None:
            axes[0] = range(first, first + count)
        # A name may claim any count, so look no further than a message can show.
        wanted = product(*(axis[: len(self.names) + _MOST_NAMED + 1] for axis in axes))
        absent = list(islice((rank for rank in wanted if rank not in self.names), _MOST_NAMED + 1))
        if not absent:
            return None
        listed = [f"rank {'/'.join(map(str, rank))} ({self.name_of(rank)})" for rank in absent[:_MOST_NAMED]]
        more = " and others" if len(absent) > _MOST_NAMED else ""
        return f"{', '.join(listed)}{more} {'is' if len(absent) == 1 else 'are'} missing"

    def require_all(self, count: int | None = None) -> None:
        if (missing := self.missing(count)) is not None:
            raise incomplete(missing)
        count = count or self.count
        if count is not None and (surplus := [n for rank, n in self.names.items() if rank[0] >= self.first + count]):
            raise Damaged(
                f"it was saved by {count} ranks, but there is also {some(surplus)}",
                remedy="Move away the files that another save has left.",
            )


def incomplete(cause: str) -> Damaged:
    alone = argument("src_format", "partial=true")
    return Damaged(cause, remedy=f"Put the files of all ranks together. To open one alone, name it and pass {alone}.")


def has_rank(name: str) -> bool:
    return _FIELD.search(name) is not None


def sets_in(directory: Location) -> list[RankSet]:
    """Every set of files with torch's suffixes in a directory, or in its ranks' directories."""
    found: dict[str, dict[Rank, str]] = {}
    for name in _candidates(directory):
        if _TORCH_SUFFIX.search(pattern := _pattern(name)) and "*" not in name:
            found.setdefault(pattern, {})[tuple(map(int, _numbers(name)))] = name
    return [RankSet(directory, pattern, dict(sorted(names.items()))) for pattern, names in found.items()]


def set_of(file: Location) -> RankSet | None:
    """The set that a file belongs to by its name, which may have no other member."""
    directory, name = file.parent, file.name
    if not has_rank(name):
        directory, name = directory.parent, f"{directory.name}/{name}"
    if not has_rank(name) or not _TORCH_SUFFIX.search(_pattern(name)):
        return None
    return next((each for each in sets_in(directory) if name in each.names.values()), None)


def _candidates(directory: Location) -> Iterator[str]:
    for name, is_directory in directory.entries().items():
        if has_rank(name) and is_directory:
            # Where the files have ranks of their own, their directories are separate runs, such as lora_rank_8.
            yield from (f"{name}/{inner}" for inner in (directory / name).names() if not has_rank(inner))
        elif has_rank(name):
            yield name


def _pattern(name: str) -> str:
    """
    >>> _pattern("mp_rank_00_001/model.pt"), _pattern("model_world_size_8_rank_3.pt")
    ('mp_rank_*_*/model.pt', 'model_world_size_8_rank_*.pt')
    """
    return _FIELD.sub(lambda field: re.sub(r"\d+", "*", field[0]), name)


def _numbers(name: str) -> list[str]:
    return [digits for field in _FIELD.finditer(name) for digits in field["numbers"].split("_")]
